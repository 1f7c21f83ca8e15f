#include "plan/gqa_split.h"

#include "kernels/sm90/layout.h"

namespace oneflash::plan {

GqaSplit::GqaSplit(Builder& builder, const Problem& problem, int32_t count)
    : builder_(builder), whole_(problem), parted_(problem), count_(count) {
  if (count == 1) return;
  parted_.kv_heads *= count;
  parted_.group /= count;
  const auto allocate = [&](int32_t columns) {
    return allocate_tensor(builder, DType::kF32,
                           extents_of(problem.keys, parted_.kv_heads, round_up(columns, kPadding)));
  };
  parted_.grad.dk = allocate(problem.head_dim);
  parted_.grad.dv = allocate(problem.value_dim);
}

void GqaSplit::finish() const {
  if (count_ == 1) return;
  const auto add_up = [&](const Tensor& parts, const Tensor& sum, int32_t columns) {
    const Extents extents = extents_of(whole_.keys, whole_.kv_heads, columns);
    builder_.launch(builder_.helper("sm90_gqa_reduce", sum.dtype),
                    builder_.strided_grid(extents.vectors() * columns / 8, DefaultLayout::kThreads),
                    sm90::GqaReduceParams{parts, sum, extents, count_}, Dependency::kPdl);
  };
  add_up(parted_.grad.dk, whole_.grad.dk, whole_.head_dim);
  add_up(parted_.grad.dv, whole_.grad.dv, whole_.value_dim);
}

}  // namespace oneflash::plan
