#include "plan/bias_gradient.h"

namespace oneflash::plan {
namespace {

Extents dbias_extents(const Problem& problem) {
  const auto [batch, heads, queries, keys] = problem.grad.dbias_shape;
  return {batch, queries, heads, keys};
}

}  // namespace

BiasGradient::BiasGradient(Builder& builder, Problem& problem)
    : builder_(builder),
      extents_(dbias_extents(problem)),
      wanted_(problem.grad.dbias),
      written_(wanted_) {
  if (!wanted_.present()) return;
  if (problem.dbias_is_by_distance()) {
    Tensor table = wanted_;
    table.data = wanted_.at<float>(0, extents_.rows - 1, 0);
    const int32_t distances = extents_.rows - 1 + extents_.columns;
    copy_tensor(builder, {}, table, {extents_.entries, 1, extents_.heads, distances}, 0);
    return;
  }
  if (problem.dbias_is_shared() && wanted_.dtype != DType::kF32) {
    problem.grad.dbias = written_ = allocate_tensor(builder, DType::kF32, extents_);
  }
  if (written_.dtype != wanted_.dtype) {
    builder.zero_words(written_.data, extents_.vectors() * extents_.columns);
  } else {
    copy_tensor(builder, {}, written_, extents_, 0);
  }
}

void BiasGradient::finish() const {
  if (written_.dtype != wanted_.dtype) {
    copy_tensor(builder_, written_, wanted_, extents_, extents_.columns);
  }
}

}  // namespace oneflash::plan
