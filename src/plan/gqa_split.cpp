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
  const Extents dk = extents_of(whole_.keys, whole_.kv_heads, whole_.head_dim);
  const Extents dv = extents_of(whole_.keys, whole_.kv_heads, whole_.value_dim);
  const int64_t pieces = dk.vectors() * max_of(dk.columns, dv.columns) / 8;
  builder_.launch(
      builder_.helper("sm90_gqa_reduce", whole_.grad.dk.dtype),
      2 * builder_.strided_grid(pieces, DefaultLayout::kThreads),
      sm90::GqaReduceParams{
          {{parted_.grad.dk, whole_.grad.dk, dk}, {parted_.grad.dv, whole_.grad.dv, dv}}, count_},
      Dependency::kPdl);
}

}  // namespace oneflash::plan
