#include "cuda/group_parts.h"

#include "kernels/sm90/layout.h"

namespace oneflash::cuda {

GroupParts::GroupParts(Launcher& launcher, const Problem& problem, int32_t count)
    : launcher_(launcher), whole_(problem), parted_(problem), count_(count) {
  if (count == 1) return;
  parted_.kv_heads *= count;
  parted_.group /= count;
  const auto allocate = [&](int32_t columns) {
    return allocate_tensor(launcher, DType::kF32,
                           extents_of(problem.keys, parted_.kv_heads, round_up(columns, kPadding)));
  };
  parted_.grad.dk = allocate(problem.head_dim);
  parted_.grad.dv = allocate(problem.value_dim);
}

void GroupParts::finish() const {
  if (count_ == 1) return;
  const auto add_up = [&](const Tensor& parts, const Tensor& sum, int32_t columns) {
    const Extents extents = extents_of(whole_.keys, whole_.kv_heads, columns);
    launcher_.launch_early(
        launcher_.only_kernel("sm90_add_heads", sum.dtype),
        launcher_.strided_grid(extents.vectors() * columns / 8, DefaultLayout::kThreads),
        sm90::AddHeadsParams{parts, sum, extents, count_});
  };
  add_up(parted_.grad.dk, whole_.grad.dk, whole_.head_dim);
  add_up(parted_.grad.dv, whole_.grad.dv, whole_.value_dim);
}

}  // namespace oneflash::cuda
