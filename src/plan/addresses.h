// Where each kernel's parameters point into a region; see plan/regions.h. A pointer that is missing
// here is not moved to real memory, and the kernel faults on its first use.
#pragma once

#include "kernels/blockwise/layout.h"
#include "kernels/common/params.h"
#include "kernels/decode/layout.h"
#include "kernels/layers/layout.h"
#include "kernels/mma/layout.h"
#include "kernels/sm90/layout.h"
#include "plan/plan.h"

namespace oneflash::plan {

// Calls `visitor.address(field)` for each such pointer, and `visitor.map(field)` for each map.
template <typename Visitor>
class AddressWalk {
 public:
  explicit AddressWalk(Visitor& visitor) : visitor_(visitor) {}

  template <typename... Fields>
  void operator()(const Fields&... fields) const {
    (visit(fields), ...);
  }

 private:
  template <typename T>
  void visit(T* const& pointer) const {
    visitor_.address(&pointer);
  }
  template <typename T, size_t kCount>
  void visit(const T (&fields)[kCount]) const {
    for (const T& field : fields) visit(field);
  }
  void visit(const Tensor& tensor) const { visit(tensor.data); }
  void visit(const TensorMap& map) const { visitor_.map(map); }
  void visit(const Clear& clear) const { visit(clear.address); }
  void visit(const Schedule& s) const {
    (*this)(s.table, s.slots_in_use, s.counter, s.split_kv.partials, s.split_kv.listed);
  }
  void visit(const Problem& p) const {
    for_each_pointer(p, [this](const auto& pointer) { this->visit(pointer); });
  }
  void visit(const MergeProblem&) const {}
  void visit(const DropoutMaskProblem&) const {}
  void visit(const CrossEntropyProblem&) const {}
  void visit(const layers::RotaryParams&) const {}
  void visit(const layers::NormParams&) const {}

  void visit(const common::Zeros& zeros) const { visit(zeros.data); }
  void visit(const common::RowOutput& output) const { visit(output.tensor); }
  void visit(const common::PrepareParams& p) const {
    (*this)(p.problem, p.counters);
    for (const auto& side : p.sides) (*this)(side.schedule, side.unused.outputs);
  }
  void visit(const common::CombineParams& p) const { (*this)(p.problem, p.schedule); }
  void visit(const common::CopyParams& p) const { (*this)(p.source, p.destination); }
  void visit(const common::Scatter& s) const { (*this)(s.sums, s.largest); }
  void visit(const common::RoundSumsParams& p) const { (*this)(p.scatter, p.destination); }
  void visit(const common::SortListsParams& p) const { (*this)(p.lists, p.sorted); }
  void visit(const common::MaskQuartersParams& p) const { (*this)(p.bits, p.quarters); }
  void visit(const common::DeltaParams& p) const { (*this)(p.problem, p.portion.zeros); }
  void visit(const common::AppendParams& p) const { (*this)(p.problem, p.rotated_q); }
  void visit(const common::MaskTilesParams& p) const { (*this)(p.mask, p.tiles, p.bits); }
  void visit(const common::PaddingTilesParams& p) const { (*this)(p.bias, p.tiles); }

  void visit(const blockwise::Operand& operand) const { visit(operand.tensor); }
  void visit(const blockwise::Params& p) const {
    (*this)(p.problem, p.schedule, p.operands, p.row_factors, p.dq_sums, p.scatters);
  }
  void visit(const mma::FinishParams& p) const { (*this)(p.problem, p.dq_sums); }
  void visit(const decode::Params& p) const {
    (*this)(p.problem, p.partials, p.combines, p.unused_rows.outputs);
  }

  void visit(const sm90::Params& p) const {
    (*this)(p.maps, p.problem, p.schedule);
    (*this)(p.dq.data, p.dq.blocks, p.dq.progress);
  }
  void visit(const sm90::GqaReduceParams& p) const {
    for (const auto& gradient : p.gradients) (*this)(gradient.source, gradient.destination);
  }
  void visit(const sm90::WidenParams& p) const { (*this)(p.narrow, p.wide); }
  void visit(const sm90::TransposeParams& p) const { (*this)(p.problem, p.schedule, p.transposed); }

  Visitor& visitor_;
};

}  // namespace oneflash::plan
