#include "cpu/append.h"

#include "cpu/rows.h"
#include "cpu/thread_count.h"

namespace oneflash::cpu {
namespace {

void append_to_head(const Problem& problem, const Kernels& kernels, int32_t batch,
                    int32_t kv_head) {
  const SequenceSpan keys = locate_keys(problem, batch);
  if (keys.length == 0) return;  // see least_cache_length
  const Append& append = problem.append;
  const SequenceSpan added = locate_rows(append.layout, problem.batch, batch);
  FloatRow row;
  for (int32_t index = 0; index < added.length; ++index) {
    const KeySlot slot = locate_key(problem, keys, keys.length - added.length + index);
    const auto read = [&](const Tensor& source, int32_t columns) {
      const void* start = address(source, added.entry, added.start + index, kv_head);
      read_row(kernels, source, start, columns, row.values);
    };
    const auto write = [&](const Tensor& cache, const Tensor& descales, int32_t columns) {
      if (cache.dtype != append.k.dtype) {  // quantised here, so the descale must be undone
        const float divisor = descale(descales, batch, kv_head);
        for (int32_t column = 0; column < columns; ++column) row.values[column] /= divisor;
      }
      write_row(kernels, cache, address(cache, slot.entry, slot.row, kv_head), columns, row.values);
    };
    read(append.k, problem.head_dim);
    if (append.rotary_dim != 0) {
      rotate(append, kernels, rotary_position(problem, batch) + index, row.values);
    }
    write(problem.k, problem.k_descale, problem.head_dim);
    read(append.v, problem.value_dim);
    write(problem.v, problem.v_descale, problem.value_dim);
  }
}

}  // namespace

void rotate(const Append& append, const Kernels& kernels, int64_t position, float* features) {
  const int32_t pairs = append.rotary_dim / 2;
  FloatRow cos;
  FloatRow sin;
  read_row(kernels, append.cos, address(append.cos, 0, position, 0), pairs, cos.values);
  read_row(kernels, append.sin, address(append.sin, 0, position, 0), pairs, sin.values);
  for (int32_t pair = 0; pair < pairs; ++pair) {
    const int32_t first = append.interleaved ? 2 * pair : pair;
    const int32_t second = append.interleaved ? first + 1 : first + pairs;
    const float x = features[first];
    const float y = features[second];
    features[first] = x * cos.values[pair] - y * sin.values[pair];
    features[second] = x * sin.values[pair] + y * cos.values[pair];
  }
}

void append_to_cache(const Problem& problem, const Kernels& kernels, int32_t most_threads) {
  const RowLayout& layout = problem.append.layout;
  const double elements = 1.0 * layout.entries * layout.rows * problem.kv_heads *
                          (problem.head_dim + problem.value_dim);
  parallel_for(int64_t{problem.batch} * problem.kv_heads,
               threads_for(elements * kWorkOfACopy, most_threads), [&](int64_t index) {
                 append_to_head(problem, kernels, static_cast<int32_t>(index / problem.kv_heads),
                                static_cast<int32_t>(index % problem.kv_heads));
               });
}

}  // namespace oneflash::cpu
