#include "cpu/bias_gradient.h"

#include <algorithm>

namespace oneflash::cpu {

// Calls body(batch, query, head, first key, count) on pieces of rows that fit a FloatRow.
template <typename Body>
void BiasGradient::for_each_run(const Body& body) const {
  const auto [batches, heads, queries, keys] = problem_.grad.dbias_shape;
  if (queries == 0 || keys == 0) return;
  for (int32_t batch = 0; batch < batches; ++batch) {
    for (int32_t head = 0; head < heads; ++head) {
      for (int32_t query = 0; query < queries; ++query) {
        for (int64_t key = 0; key < keys; key += kMaxHeadDim) {
          body(batch, query, head, key,
               static_cast<int32_t>(min_of<int64_t>(kMaxHeadDim, keys - key)));
        }
      }
    }
  }
}

BiasGradient::BiasGradient(const Problem& problem, const Kernels& kernels)
    : problem_(problem), kernels_(kernels), sums_(problem.grad.dbias) {
  if (!sums_.present()) return;
  if (sums_.dtype == DType::kF32) {
    FloatRow zeros{};
    for_each_run([&](int32_t batch, int32_t query, int32_t head, int64_t key, int32_t count) {
      write_row(kernels, sums_, address(sums_, batch, query, head, key), count, zeros.values);
    });
    return;
  }
  const int32_t* shape = problem.grad.dbias_shape;
  if (*std::min_element(shape, shape + 4) == 0) return;
  int64_t elements = 1;
  const auto next_stride = [&](int32_t extent) {
    const int64_t stride = extent > 1 ? elements : 0;
    elements *= extent;
    return stride;
  };
  sums_.column_stride = next_stride(shape[3]);
  sums_.row_stride = next_stride(shape[2]);
  sums_.head_stride = next_stride(shape[1]);
  sums_.batch_stride = next_stride(shape[0]);
  storage_.resize(elements);
  sums_.data = storage_.data();
  sums_.dtype = DType::kF32;
}

bool BiasGradient::is_shared() const {
  return sums_.present() && ((sums_.batch_stride == 0 && problem_.batch > 1) ||
                             (sums_.head_stride == 0 && problem_.heads > 1) ||
                             (sums_.row_stride == 0 && problem_.queries.longest > 1));
}

void BiasGradient::add(const Unit& unit, const Lanes& lanes, Range keys, const Matrix& gradient) {
  // Tiles that share an element agree on this offset.
  const auto region = static_cast<uint64_t>(
      sums_.offset(unit.batch, 0, unit.kv_head, unit.list ? 0 : keys.begin / kKeyBlock));
  const std::lock_guard lock(locks_[region % locks_.size()]);
  for (int32_t lane = 0; lane < lanes.count; ++lane) {
    auto* sums =
        sums_.at<float>(unit.batch, unit.first_query + lanes.query[lane], lanes.head[lane]);
    const float* terms = gradient.row(lane);
    for (int32_t n = 0; n < keys.size(); ++n) {
      const int32_t key = unit.key_at(keys.begin + n);
      if (key != KeyList::kSkipped) sums[key * sums_.column_stride] += terms[n];
    }
  }
}

void BiasGradient::finish() const {
  if (storage_.empty()) return;
  const Tensor& dbias = problem_.grad.dbias;
  FloatRow row;
  for_each_run([&](int32_t batch, int32_t query, int32_t head, int64_t key, int32_t count) {
    read_row(kernels_, sums_, address(sums_, batch, query, head, key), count, row.values);
    write_row(kernels_, dbias, address(dbias, batch, query, head, key), count, row.values);
  });
}

}  // namespace oneflash::cpu
