#include "cuda/bias_gradient.h"

namespace oneflash::cuda {
namespace {

Extents dbias_extents(const Problem& problem) {
  const auto [batch, heads, queries, keys] = problem.grad.dbias_shape;
  return {batch, queries, heads, keys};
}

}  // namespace

bool BiasGradient::is_shared(const Problem& problem) {
  const Extents extents = dbias_extents(problem);
  return extents.entries < problem.batch || extents.heads < problem.heads ||
         extents.rows < problem.queries.longest || extents.columns < problem.keys.longest;
}

BiasGradient::BiasGradient(Launcher& launcher, Problem& problem)
    : launcher_(launcher),
      extents_(dbias_extents(problem)),
      wanted_(problem.grad.dbias),
      written_(wanted_) {
  if (!wanted_.present()) return;
  if (is_shared(problem) && wanted_.dtype != DType::kF32) {
    problem.grad.dbias = written_ = allocate_tensor(launcher, DType::kF32, extents_);
  }
  if (written_.dtype != wanted_.dtype) {
    launcher.zero_words(written_.data, extents_.vectors() * extents_.columns);
  } else {
    copy_tensor(launcher, {}, written_, extents_, 0);
  }
}

void BiasGradient::finish() const {
  if (written_.dtype != wanted_.dtype) {
    copy_tensor(launcher_, written_, wanted_, extents_, extents_.columns);
  }
}

}  // namespace oneflash::cuda
