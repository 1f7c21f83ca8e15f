// Writes new keys and values into the cache, rotating the keys, and rotates the queries into a
// copy. A warp takes one head of one token.
#pragma once

#include "kernels/common/grid.cuh"

namespace oneflash::common {

// Element `column` of the vector at `offset`, rotated to `position`.
OF_DEVICE float rotated_element(const Append& append, const Tensor& source, int64_t offset,
                                int32_t column, int64_t position) {
  const float value = tile::load_element(source, offset + column * source.column_stride);
  if (column >= append.rotary_dim) return value;
  const int32_t pairs = append.rotary_dim / 2;
  const bool second = append.interleaved ? column % 2 == 1 : column >= pairs;
  const int32_t distance = append.interleaved ? 1 : pairs;
  const int32_t pair = append.interleaved ? column / 2 : column - (second ? pairs : 0);
  const float partner = tile::load_element(
      source, offset + (second ? column - distance : column + distance) * source.column_stride);
  const float cos = tile::load_element(append.cos, append.cos.offset(0, position, 0, pair));
  const float sin = tile::load_element(append.sin, append.sin.offset(0, position, 0, pair));
  return ptx::fma(value, cos, partner * (second ? sin : -sin));
}

// A warp writes one head of one new key, and its value. It is number `token` of the `added` that
// end the `keys` of sequence `batch`.
OF_DEVICE void write_new_key(const Problem& problem, const VectorPlace& place, int32_t batch,
                             const SequenceSpan& keys, int32_t added, int32_t token) {
  const Append& append = problem.append;
  const KeySlot slot = locate_key(problem, keys, keys.length - added + token);
  if (!slot.valid) return;
  const VectorPlace target{slot.entry, slot.row, place.head};
  const int64_t position = rotary_position(problem, batch) + token;
  // Keys of another type than the cache's are true values, which the cache holds divided.
  const bool converts = append.k.dtype != problem.k.dtype;
  const float k_descale = converts ? tile::descale_of(problem.k_descale, batch, place.head) : 1.0F;
  const float v_descale = converts ? tile::descale_of(problem.v_descale, batch, place.head) : 1.0F;
  OF_NO_UNROLL
  for (int column = tile::lane(); column < problem.head_dim; column += 32) {
    const float key = rotated_element(append, append.k, place.in(append.k), column, position);
    tile::store_element(problem.k, target.in(problem.k, column), key / k_descale);
  }
  OF_NO_UNROLL
  for (int column = tile::lane(); column < problem.value_dim; column += 32) {
    const float value = tile::load_element(append.v, place.in(append.v, column));
    tile::store_element(problem.v, target.in(problem.v, column), value / v_descale);
  }
}

// The same where the new key and value are aligned, and already in the cache's form.
template <int kElementBytes>
OF_DEVICE void copy_new_key(const Problem& problem, const VectorPlace& place, const KeySlot& slot) {
  constexpr int kPiece = 16 / kElementBytes;
  const VectorPlace target{slot.entry, slot.row, place.head};
  const auto address = [](const Tensor& tensor, const VectorPlace& vector, int column) {
    return reinterpret_cast<tile::Words4*>(static_cast<unsigned char*>(tensor.data) +
                                           (vector.in(tensor) + column) * kElementBytes);
  };
  const int end = slot.valid ? problem.value_dim : -problem.head_dim;
  // The key's columns count as negative, so that one trip to memory fetches both.
  OF_NO_UNROLL
  for (int column = kPiece * tile::lane() - problem.head_dim; column < end; column += 32 * kPiece) {
    const int key_column = column + problem.head_dim;
    *(column < 0 ? address(problem.k, target, key_column) : address(problem.v, target, column)) =
        *(column < 0 ? address(problem.append.k, place, key_column)
                     : address(problem.append.v, place, column));
  }
}

// Writes a key whose sequence is not yet known.
OF_DEVICE void write_new_key(const Problem& problem, const VectorPlace& place) {
  const RowLayout& layout = problem.append.layout;
  const int32_t batch = sequence_at(layout, problem.batch, place.entry, place.row);
  const SequenceSpan added = locate_rows(layout, problem.batch, batch);
  const Sequence sequence = locate(problem, batch);
  const int32_t token = place.row - added.start;
  if (!sequence.valid() || token < 0 || token >= added.length) return;
  if (sequence.keys.length == 0) return;  // see least_cache_length
  write_new_key(problem, place, batch, sequence.keys, added.length, token);
}

template <KernelSpec kSpec>
struct AppendToCache {
  using Layout = PlainLayout<kSpec>;
  using Params = AppendParams;

  OF_DEVICE static void run(const Params& params) {
    const Problem& problem = params.problem;
    const RowLayout& added = problem.append.layout;
    const int64_t keys = int64_t{added.entries} * added.rows * problem.kv_heads;
    const int64_t queries = params.rotated_q.present() ? int64_t{problem.queries.entries} *
                                                             problem.queries.rows * problem.heads
                                                       : 0;
    for (int64_t index = grid_thread() / 32; index < keys + queries; index += grid_threads() / 32) {
      if (index < keys) {
        write_new_key(problem, VectorPlace::of(index, added.rows, problem.kv_heads));
      } else {
        rotate_query(params, VectorPlace::of(index - keys, problem.queries.rows, problem.heads));
      }
    }
  }

 private:
  OF_DEVICE static void rotate_query(const Params& params, const VectorPlace& place) {
    const Problem& problem = params.problem;
    const int32_t batch = sequence_at(problem.queries, problem.batch, place.entry, place.row);
    const Sequence sequence = locate(problem, batch);
    const int32_t token = place.row - sequence.queries.start;
    const bool used = sequence.valid() && 0 <= token && token < sequence.queries.length;
    const int64_t position =
        used ? rotary_position(problem, batch) + (problem.append.queries_advance ? token : 0) : 0;
    for (int column = tile::lane(); column < problem.head_dim; column += 32) {
      const float query =
          used ? rotated_element(problem.append, problem.q, place.in(problem.q), column, position)
               : 0.0F;
      tile::store_element(params.rotated_q, place.in(params.rotated_q, column), query);
    }
  }
};

}  // namespace oneflash::common
