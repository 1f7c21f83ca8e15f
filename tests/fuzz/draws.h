// Turns a fuzzer's bytes into the structs of the C ABI. Random bytes would fail the first check, so
// a call is drawn well formed, with sizes near the limits, and is damaged afterwards.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/problem.h"
#include "oneflash.h"

namespace oneflash::fuzz {

class Draws {
 public:
  Draws(const uint8_t* data, size_t size) : bytes_(data, size) {}

  int below(int count) { return bytes_.ConsumeIntegralInRange(0, count - 1); }
  bool seldom() { return below(4) == 3; }

  int64_t number() {
    constexpr int64_t kEdges[] = {
        0,         16,        63,         64,        65,         96,        128,      129,
        192,       256,       512,        576,       1024,       1025,      4096,     65535,
        65536,     1 << 20,   1 << 24,    1 << 30,   0x40000001, -1,        -2,       INT32_MIN,
        INT32_MAX, 1LL << 31, 0x7FFFFFFE, 1LL << 32, 1LL << 40,  INT64_MAX, INT64_MIN};
    const int choice = below(2 * std::size(kEdges));
    return choice < std::ssize(kEdges) ? 1 + choice % 8 : kEdges[choice - std::size(kEdges)];
  }

  oneflash_attention attention(bool backward) {
    oneflash_attention call{sizeof call, static_cast<uint32_t>(below(256)), device()};
    if (call.device.type == ONEFLASH_CUDA && seldom()) call.backend = 2 + below(3);
    draw_scalars(call);
    const Sizes sizes = draw_sizes();
    const int32_t dtype = ONEFLASH_FLOAT32 + below(backward ? 3 : 4);
    const Shape queries = rows(call.cu_seqlens_q, sizes.batch, sizes.queries);
    Shape keys = rows(call.cu_seqlens_k, sizes.batch, sizes.keys);
    if (!backward) draw_cache(call, sizes, dtype, keys);
    call.q = input(dtype, queries, {sizes.heads, sizes.dim});
    const int32_t key_dtype = !backward && seldom() ? ONEFLASH_FLOAT8_E4M3 : dtype;
    call.k = input(key_dtype, keys, {sizes.kv_heads, sizes.dim});
    call.v = input(key_dtype, keys, {sizes.kv_heads, sizes.value_dim});
    call.out = tensor(dtype == ONEFLASH_FLOAT8_E4M3 ? ONEFLASH_BFLOAT16 : dtype, queries,
                      {sizes.heads, sizes.value_dim});
    call.lse = tensor(ONEFLASH_FLOAT32, {queries.begin(), queries.end() - 1},
                      {sizes.heads, sizes.queries});
    if (!backward && seldom()) call.qv = input(dtype, queries, {sizes.heads, sizes.value_dim});
    draw_options(call, sizes);
    if (seldom()) call.indices = input(integers(), queries, {or_one(sizes.kv_heads), number()});
    if (!backward && seldom()) call.flags |= ONEFLASH_TANGENTS;
    if (backward || (call.flags & ONEFLASH_TANGENTS) != 0) draw_gradients(call);
    if (!backward && seldom()) {
      call.flags |= ONEFLASH_MAX_SCORES;
      call.out = {};
    }
    return call;
  }

  oneflash_merge_args merge() {
    const Shape parts{number()};
    const Shape lse{number(), number()};
    const Shape out{lse[0], lse[1], number()};
    return {sizeof(oneflash_merge_args),
            0,
            device(),
            tensor(floats(), parts, out),
            tensor(ONEFLASH_FLOAT32, parts, lse),
            tensor(floats(), out),
            maybe(ONEFLASH_FLOAT32, lse)};
  }

  oneflash_dropout_args dropout() {
    return {sizeof(oneflash_dropout_args),
            0,
            device(),
            below(4) / 4.0,
            tensor(ONEFLASH_INT64, {2}),
            tensor(ONEFLASH_BOOL, {number(), number(), number(), number()})};
  }

  // Overwrites a few words anywhere in the struct.
  template <typename Call>
  void damage(Call& call) {
    for (int count = seldom() ? 1 + below(8) : 0; count > 0; --count) {
      const int64_t value = seldom() ? bytes_.ConsumeIntegral<int64_t>() : number();
      const size_t width = 4 << below(2);
      std::memcpy(reinterpret_cast<char*>(&call) + width * below(sizeof call / width), &value,
                  width);
    }
  }

 private:
  using Shape = std::vector<int64_t>;

  struct Sizes {
    int64_t batch, queries, keys, kv_heads, dim, value_dim, heads;
  };

  static int64_t wrapped_product(int64_t a, int64_t b) {
    return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
  }

  int64_t extent(int64_t least, int64_t most) { return std::clamp(number(), least, most); }
  int32_t floats() { return ONEFLASH_FLOAT32 + below(3); }
  int32_t integers() { return ONEFLASH_INT32 + below(2); }
  int64_t or_one(int64_t extent) { return seldom() ? 1 : extent; }

  oneflash_device device() {
    const int choice = below(16);  // the CPU does the work, which takes far longer
    return choice < 15 ? oneflash_device{ONEFLASH_CUDA, choice % 5}
                       : oneflash_device{ONEFLASH_CPU, 1};
  }

  Sizes draw_sizes() {
    Sizes sizes{extent(0, INT32_MAX - 1), extent(0, kMaxSequence), extent(0, kMaxSequence),
                extent(1, kMaxHeads), extent(1, kMaxHeadDim)};
    sizes.value_dim = seldom() ? extent(1, kMaxHeadDim) : sizes.dim;
    sizes.heads = sizes.kv_heads * extent(1, kMaxHeads / sizes.kv_heads);
    return sizes;
  }

  // As an input may be: every row is the same one, so its extents cost no memory.
  oneflash_tensor input(int32_t dtype, const Shape& shape, const Shape& rest = {}) {
    oneflash_tensor result = tensor(dtype, shape, rest);
    if (repeats_rows_) {
      std::fill_n(result.stride, result.rank - 1, 0);
    } else if (seldom()) {
      result.stride[below(result.rank)] = 0;
    }
    return result;
  }

  // Contiguous, or with some axes reversed or spread out. It has no memory yet.
  oneflash_tensor tensor(int32_t dtype, Shape shape, const Shape& rest = {}) {
    shape.insert(shape.end(), rest.begin(), rest.end());
    oneflash_tensor result{nullptr, dtype, static_cast<int32_t>(shape.size())};
    const bool plain = !seldom();
    int64_t stride = 1;
    for (int axis = result.rank - 1; axis >= 0; --axis) {
      constexpr int64_t kSteps[] = {1, 1, -1, 2};
      const int64_t step = plain ? 1 : kSteps[below(4)];
      result.shape[axis] = shape[axis];
      result.stride[axis] = wrapped_product(stride, step);
      stride = wrapped_product(wrapped_product(stride, std::abs(step)), shape[axis]);
    }
    return result;
  }

  oneflash_tensor maybe(int32_t dtype, const Shape& shape) {
    return seldom() ? tensor(dtype, shape) : oneflash_tensor{};
  }

  oneflash_tensor like(const oneflash_tensor& other) {
    return tensor(other.dtype, {other.shape, other.shape + other.rank});
  }

  // The leading axes of a dense or a packed tensor.
  Shape rows(oneflash_tensor& offsets, int64_t batch, int64_t count) {
    offsets = maybe(integers(), {batch + 1});
    return offsets.dtype != ONEFLASH_ABSENT ? Shape{count} : Shape{batch, count};
  }

  void draw_scalars(oneflash_attention& call) {
    call.num_splits = below(3);
    call.scale = below(4) - 1.0;
    call.window_left = number();
    call.window_right = number();
    if (seldom()) call.chunk = number();
    if (seldom()) call.softcap = 30;
    if (seldom()) call.dropout = 0.25;
    call.rng_state = tensor(ONEFLASH_INT64, {2});
  }

  void draw_cache(oneflash_attention& call, const Sizes& sizes, int32_t dtype, Shape& keys) {
    call.cache_batch_idx = maybe(integers(), {sizes.batch});
    call.cache_leftpad = maybe(integers(), {sizes.batch});
    if (seldom()) {
      call.block_table = tensor(integers(), {sizes.batch, number()});
      keys = {number(), number()};
    }
    if (seldom()) {
      for (oneflash_tensor* descale : {&call.q_descale, &call.k_descale, &call.v_descale}) {
        *descale = tensor(ONEFLASH_FLOAT32, {or_one(sizes.batch), or_one(sizes.kv_heads)});
      }
    }
    if (!seldom()) return;
    const Shape added = rows(call.cu_seqlens_k_new, sizes.batch, number());
    call.k_new = input(dtype, added, {sizes.kv_heads, sizes.dim});
    call.v_new = input(dtype, added, {sizes.kv_heads, sizes.value_dim});
    if (!seldom()) return;
    call.rotary_cos = call.rotary_sin = tensor(floats(), {number(), number()});
    call.rotary_seqlens = maybe(integers(), {sizes.batch});
  }

  void draw_options(oneflash_attention& call, const Sizes& sizes) {
    call.seqused_q = maybe(integers(), {sizes.batch});
    if (call.k_new.dtype != ONEFLASH_ABSENT || seldom()) {
      call.seqused_k = tensor(integers(), {sizes.batch});
    }
    call.alibi_slopes = maybe(ONEFLASH_FLOAT32, {or_one(sizes.batch), sizes.heads});
    call.sinks = maybe(floats(), {sizes.heads});
    const auto over_scores = [&](int32_t dtype, int64_t tile) {
      const auto tiles = [&](int64_t count) { return count / tile + (count % tile > 0 ? 1 : 0); };
      return input(dtype, {or_one(sizes.batch), or_one(sizes.heads), or_one(tiles(sizes.queries)),
                           or_one(tiles(sizes.keys))});
    };
    if (seldom()) call.bias = over_scores(floats(), 1);
    if (seldom()) {
      call.mask = over_scores(ONEFLASH_BOOL, 1);
    } else if (seldom()) {
      call.mask_tiles = over_scores(ONEFLASH_INT32, ONEFLASH_MASK_TILE);
      if (seldom()) call.flags |= ONEFLASH_FINE_MASK;
      if (seldom()) list_tiles(call);
      call.mask_bits = maybe(ONEFLASH_INT32, {number(), ONEFLASH_MASK_TILE, 4});
    }
  }

  void list_tiles(oneflash_attention& call) {
    const int64_t* shape = call.mask_tiles.shape;
    call.mask_query_lists = input(ONEFLASH_INT32, {shape[0], shape[1], shape[2], 2});
    call.mask_key_lists = input(ONEFLASH_INT32, {shape[0], shape[1], shape[3], 2});
    call.mask_entries = tensor(ONEFLASH_INT32, {number(), 2});
    call.mask_tiles = {};
  }

  void draw_gradients(oneflash_attention& call) {
    call.dout = like(call.out);
    call.dq = like(call.q);
    call.dk = like(call.k);
    call.dv = like(call.v);
    call.dbias = like(call.bias);
    if (seldom()) call.dlse = like(call.lse);
    if (seldom()) call.delta = like(call.lse);
    if (call.sinks.dtype != ONEFLASH_ABSENT) {
      call.dsinks = tensor(ONEFLASH_FLOAT32, {call.sinks.shape[0]});
    }
  }

  FuzzedDataProvider bytes_;
  bool repeats_rows_ = below(2) == 1;
};

}  // namespace oneflash::fuzz
