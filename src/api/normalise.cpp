#include "api/normalise.h"

#include <array>
#include <cfloat>
#include <cmath>

#include "api/arguments.h"
#include "core/dropout.h"
#include "core/mean_key.h"

namespace oneflash::api {
namespace {

constexpr int64_t kMaxBatch = INT32_MAX - 1;
constexpr double kMaxScale = 0x1p120;
constexpr uint32_t kAttentionFlags = (ONEFLASH_WHOLE_ROWS << 1) - 1;

constexpr Axis kBatch{"batch", &Tensor::batch_stride, 0, kMaxBatch};
constexpr Axis kOffsets{"batch + 1", &Tensor::batch_stride, 1, kMaxBatch + 1};
constexpr Axis kPages{"pages", &Tensor::batch_stride, 0, INT32_MAX};
constexpr Axis kRows{"rows", &Tensor::row_stride, 0, kMaxSequence};
constexpr Axis kPageRows{"page size", &Tensor::row_stride, 1, kMaxSequence};
constexpr Axis kTokens{"tokens", &Tensor::row_stride, 0, INT32_MAX};
constexpr Axis kQueries{"queries", &Tensor::row_stride, 0, kMaxSequence};
constexpr Axis kHeads{"heads", &Tensor::head_stride, 1, kMaxHeads};
constexpr Axis kKeyHeads{"key heads", &Tensor::head_stride, 1, kMaxHeads};
constexpr Axis kKeys{"keys", &Tensor::column_stride, 0, kMaxSequence};
constexpr Axis kHeadDim{"head dim", &Tensor::column_stride, 1, kMaxHeadDim};
constexpr Axis kValueDim{"value dim", &Tensor::column_stride, 1, kMaxHeadDim};

// An extent that has passed its check, counted from the last axis.
int32_t last_extent(const oneflash_tensor& tensor, int32_t from_end = 0) {
  return static_cast<int32_t>(tensor.shape[tensor.rank - 1 - from_end]);
}

void check_flags(uint32_t flags, uint32_t known) {
  if ((flags & ~known) != 0) refuse("flags is ", flags, "; only the bits of ", known, " are known");
}

void require(const char* name, const oneflash_tensor& argument, const char* needed_name,
             const oneflash_tensor& needed) {
  if (given(argument) && !given(needed)) {
    refuse(Argument{name}, " is given, so ", Argument{needed_name}, " must be too");
  }
}

float empty_lse(uint32_t flags) {
  return (flags & ONEFLASH_EMPTY_LSE_POSITIVE) != 0 ? kInfinity : -kInfinity;
}

Dropout take_dropout(double share, const oneflash_tensor& rng_state) {
  if (std::isnan(share) || share < 0 || share >= 1) {
    refuse(Argument{"dropout"}, " is ", share, "; it must be at least 0 and below 1");
  }
  const uint32_t threshold = dropout_threshold(share);
  if (threshold == 0 && !given(rng_state)) return {};
  const Axis pair{"seed and offset", &Tensor::batch_stride, 2, 2};
  const Tensor state = take("rng_state", rng_state, {DType::kI64}, {pair});
  if (threshold == 0) return {};
  return {as_indices(state), threshold, 32768.0F / static_cast<float>(32768 - threshold)};
}

// The leading axes of a family of tensors, such as q, out and their gradients.
struct RowAxes {
  bool packed;
  Axis entries;
  Axis rows;

  Tensor take(const char* name, const oneflash_tensor& argument, DTypes dtypes, const Axis& heads,
              const Axis& dim, Access access = Access::kRead) const {
    return packed ? api::take(name, argument, dtypes, {rows, heads, dim}, access)
                  : api::take(name, argument, dtypes, {entries, rows, heads, dim}, access);
  }

  // One float32 for each row and head.
  Tensor take_statistic(const char* name, const oneflash_tensor& argument, const Axis& heads,
                        Access access) const {
    return packed ? api::take(name, argument, kFloat32, {heads, rows}, access)
                  : api::take(name, argument, kFloat32, {entries, heads, rows}, access);
  }

  // Holds the rest of the family to the extents of its first member.
  RowLayout fix_to(const oneflash_tensor& first) {
    RowLayout layout{.rows = last_extent(first, 2), .entries = packed ? 1 : last_extent(first, 3)};
    layout.longest = min_of(layout.rows, kMaxSequence);
    entries = entries.exactly(layout.entries);
    rows = rows.exactly(layout.rows);
    return layout;
  }
};

// The kinds of score mods.
struct PositiveScalarTag {};
struct PerHeadTag {};
struct PerScoreTag {};

// Each step checks its arguments against what the earlier ones have fixed.
class AttentionReader {
 public:
  AttentionReader(const oneflash_attention& call, oneflash_pass pass)
      : call_(call),
        backward_(pass == ONEFLASH_BACKWARD),
        differentiates_(backward_ || has(ONEFLASH_TANGENTS)) {}

  Problem read() {
    check_flags(call_.flags, kAttentionFlags);
    if (differentiates_) refuse_forward_fields();
    read_queries();
    read_cache();
    read_keys();
    read_results();
    read_window();
    read_scalars();
    read_score_mods();
    read_head_options();
    read_masks();
    read_indices();
    read_append();
    read_rotary();
    if (has(ONEFLASH_TANGENTS)) read_tangents();
    if (backward_) read_gradients();
    problem_.subtracts_mean_key = has(ONEFLASH_WHOLE_ROWS) && can_subtract_mean_key(problem_);
    return problem_;
  }

 private:
  bool has(oneflash_flags flag) const { return (call_.flags & flag) != 0; }

  IndexArray per_sequence(const char* name, const oneflash_tensor& argument) const {
    return as_indices(take_if_given(name, argument, kIntegers, {batch_}));
  }

  IndexArray offsets(const char* name, const oneflash_tensor& argument) const {
    return as_indices(
        take_if_given(name, argument, kIntegers, {kOffsets.exactly(problem_.batch + 1)}));
  }

  void refuse_forward_fields() const {
    const auto refuse_if_given = [&](const char* name, const oneflash_tensor& argument) {
      if (!given(argument)) return;
      refuse(Argument{name}, " is given, but only the forward pass takes it",
             backward_ ? "" : ", and only without ONEFLASH_TANGENTS");
    };
    refuse_if_given("block_table", call_.block_table);
    refuse_if_given("cache_batch_idx", call_.cache_batch_idx);
    refuse_if_given("cache_leftpad", call_.cache_leftpad);
    refuse_if_given("k_new", call_.k_new);
    refuse_if_given("v_new", call_.v_new);
    refuse_if_given("cu_seqlens_k_new", call_.cu_seqlens_k_new);
    refuse_if_given("rotary_cos", call_.rotary_cos);
    refuse_if_given("rotary_sin", call_.rotary_sin);
    refuse_if_given("rotary_seqlens", call_.rotary_seqlens);
    refuse_if_given("qv", call_.qv);
    refuse_if_given("q_descale", call_.q_descale);
    refuse_if_given("k_descale", call_.k_descale);
    refuse_if_given("v_descale", call_.v_descale);
  }

  void read_queries() {
    const bool packed = given(call_.cu_seqlens_q);
    query_axes_ = {packed, kBatch, packed ? kTokens : kRows};
    const DTypes dtypes =
        differentiates_ ? kFloats : DTypes{DType::kF32, DType::kF16, DType::kBF16, DType::kE4M3};
    problem_.q = query_axes_.take("q", call_.q, dtypes, kHeads, kHeadDim);
    problem_.heads = last_extent(call_.q, 1);
    problem_.head_dim = last_extent(call_.q);
    problem_.queries = query_axes_.fix_to(call_.q);
    problem_.queries.offsets =
        as_indices(take_if_given("cu_seqlens_q", call_.cu_seqlens_q, kIntegers, {kOffsets}));
    problem_.batch = packed ? last_extent(call_.cu_seqlens_q) - 1 : problem_.queries.entries;
    batch_ = kBatch.exactly(problem_.batch);
    heads_ = kHeads.exactly(problem_.heads);
    head_dim_ = kHeadDim.exactly(problem_.head_dim);
    problem_.queries.used = per_sequence("seqused_q", call_.seqused_q);
  }

  // Also settles the leading axes of k and v.
  void read_cache() {
    Cache& cache = problem_.cache;
    cache.batch_index = per_sequence("cache_batch_idx", call_.cache_batch_idx);
    cache.leftpad = per_sequence("cache_leftpad", call_.cache_leftpad);
    const Axis any_entries{"cache entries", &Tensor::batch_stride, min_of(problem_.batch, 1),
                           INT32_MAX};
    const Axis entries = cache.batch_index.present() ? any_entries : batch_;
    if (given(call_.block_table)) {
      const Axis columns{"pages a sequence", &Tensor::column_stride, 0, INT32_MAX};
      cache.block_table =
          as_indices(take("block_table", call_.block_table, kIntegers, {entries, columns}));
      cache.table_rows = last_extent(call_.block_table, 1);
      cache.table_columns = last_extent(call_.block_table);
      key_axes_ = {false, kPages, kPageRows};
    } else if (given(call_.cu_seqlens_k)) {
      if (cache.batch_index.present()) {
        refuse(Argument{"cache_batch_idx"},
               " is given with packed keys; it needs dense or paged ones");
      }
      key_axes_ = {true, kBatch, kTokens};
    } else {
      key_axes_ = {false, entries, kRows};
    }
  }

  void read_keys() {
    const DType q_dtype = problem_.q.dtype;
    const DTypes dtypes = differentiates_ ? DTypes{q_dtype} : DTypes{q_dtype, DType::kE4M3};
    const Access access =
        given(call_.k_new) && !has(ONEFLASH_MAX_SCORES) ? Access::kWrite : Access::kRead;
    problem_.k = key_axes_.take("k", call_.k, dtypes, kKeyHeads, head_dim_, access);
    problem_.kv_heads = last_extent(call_.k, 1);
    if (problem_.heads % problem_.kv_heads != 0) {
      refuse(Argument{"k"}, " has ", problem_.kv_heads, " heads; that must divide the ",
             problem_.heads, " heads of ", Argument{"q"});
    }
    problem_.group = problem_.heads / problem_.kv_heads;
    key_heads_ = kKeyHeads.exactly(problem_.kv_heads);
    RowLayout& keys = problem_.keys;
    keys = key_axes_.fix_to(call_.k);
    keys.offsets = offsets("cu_seqlens_k", call_.cu_seqlens_k);
    keys.used = per_sequence("seqused_k", call_.seqused_k);
    if (problem_.cache.paged()) {
      keys.longest = static_cast<int32_t>(
          min_of<int64_t>(int64_t{problem_.cache.table_columns} * keys.rows, kMaxSequence));
    }
    problem_.v = key_axes_.take("v", call_.v, {problem_.k.dtype}, key_heads_, kValueDim, access);
    problem_.value_dim = last_extent(call_.v);
    value_dim_ = kValueDim.exactly(problem_.value_dim);
    if (given(call_.qv)) {
      problem_.qv = query_axes_.take("qv", call_.qv, {q_dtype}, heads_, value_dim_);
    }
  }

  void read_max_scores() {
    if (backward_) refuse("flags has ONEFLASH_MAX_SCORES, but only the forward pass takes it");
    if (given(call_.out)) refuse(Argument{"out"}, " is given, but ONEFLASH_MAX_SCORES takes none");
    problem_.lse = query_axes_.take_statistic("lse", call_.lse, heads_, Access::kWrite);
    problem_.finds_max_scores = true;
  }

  void read_results() {
    if (has(ONEFLASH_MAX_SCORES)) return read_max_scores();
    const DType dtype = problem_.q.dtype == DType::kE4M3 ? DType::kBF16 : problem_.q.dtype;
    const Access access = backward_ ? Access::kRead : Access::kWrite;
    problem_.out = query_axes_.take("out", call_.out, {dtype}, heads_, value_dim_, access);
    if (backward_ || given(call_.lse)) {
      problem_.lse = query_axes_.take_statistic("lse", call_.lse, heads_, access);
    }
  }

  void read_window() {
    const auto bound = [](int64_t reach) {
      return reach < 0 || reach >= kMaxSequence ? Window::kUnbounded : static_cast<int32_t>(reach);
    };
    Window& window = problem_.window;
    if (has(ONEFLASH_WINDOW)) {
      window.left = bound(call_.window_left);
      window.right = bound(call_.window_right);
    }
    if (has(ONEFLASH_CAUSAL)) window.right = 0;
    if (call_.chunk < 0) {
      refuse(Argument{"chunk"}, " is ", call_.chunk, "; it must be positive, or 0 for none");
    }
    window.chunk = static_cast<int32_t>(min_of<int64_t>(call_.chunk, kMaxSequence));
    window.top_left = has(ONEFLASH_TOP_LEFT);
  }

  void read_scalars() {
    const int32_t features = problem_.head_dim + (problem_.qv.present() ? problem_.value_dim : 0);
    const double scale = has(ONEFLASH_SCALE) ? call_.scale : 1 / std::sqrt(features);
    if (std::isnan(scale) || std::fabs(scale) > kMaxScale) {
      refuse(Argument{"scale"}, " is ", scale,
             "; it must be finite, and at most 2^120 in size so that scores fit float32");
    }
    problem_.scale = static_cast<float>(scale);
    if (call_.num_splits < 0) {
      refuse(Argument{"num_splits"}, " is ", call_.num_splits,
             "; it must be positive, or 0 for automatic");
    }
    problem_.num_splits = call_.num_splits;
    problem_.empty_lse = problem_.finds_max_scores ? -kInfinity : empty_lse(call_.flags);
    problem_.deterministic = has(ONEFLASH_DETERMINISTIC);
    problem_.center_keys = has(ONEFLASH_CENTER_KEYS);
    problem_.may_sum_dk_dv = has(ONEFLASH_SUM_OF_DK_DV);
    problem_.dropout = take_dropout(call_.dropout, call_.rng_state);
  }

  void read_score_mods() {
#define OF_READ(field, feature, kind) problem_.field = read(#field, call_.field, kind##Tag{});
    OF_SCORE_MODS(OF_READ)
#undef OF_READ
  }

  static float read(const char* name, double value, PositiveScalarTag /*kind*/) {
    const bool is_normal = FLT_MIN <= value && value <= FLT_MAX;
    if (!is_normal && value != 0) {
      refuse(Argument{name}, " is ", value,
             "; it must be a positive finite float32, or 0 for none");
    }
    return static_cast<float>(value);
  }

  Tensor read(const char* name, const oneflash_tensor& argument, PerHeadTag /*kind*/) const {
    return argument.rank == 1 ? take_if_given(name, argument, kFloat32, {heads_})
                              : take_if_given(name, argument, kFloat32, {batch_.or_one(), heads_});
  }

  Tensor read(const char* name, const oneflash_tensor& argument, PerScoreTag /*kind*/) {
    return given(argument) ? take_over_scores(name, argument, kFloats, 1) : Tensor{};
  }

  void read_head_options() {
    problem_.sinks = take_if_given("sinks", call_.sinks, kFloats, {heads_});
    const auto descale = [&](const char* name, const oneflash_tensor& argument) {
      return take_if_given(name, argument, kFloat32, {batch_.or_one(), key_heads_.or_one()});
    };
    problem_.q_descale = descale("q_descale", call_.q_descale);
    problem_.k_descale = descale("k_descale", call_.k_descale);
    problem_.v_descale = descale("v_descale", call_.v_descale);
  }

  // The axes over the queries and the keys of an array whose entries each cover `tile` of them.
  std::array<Axis, 2> score_axes(int32_t tile) const {
    const auto varies = [](const RowLayout& layout) {
      return layout.packed() || layout.used.present();
    };
    const bool ragged_queries = varies(problem_.queries);
    const bool ragged_keys = varies(problem_.keys) || problem_.cache.leftpad.present();
    const bool dense = !ragged_queries && !ragged_keys && !problem_.cache.paged() &&
                       !problem_.cache.batch_index.present();
    const auto reach = [&](const char* axis, int64_t Tensor::*stride, const RowLayout& layout,
                           bool ragged) {
      const int32_t needed = ceil_div(layout.longest, tile);
      return Axis{axis, stride, ragged ? 0 : needed, dense ? needed : INT32_MAX, true};
    };
    return {reach(tile == 1 ? "queries" : "query tiles", &Tensor::row_stride, problem_.queries,
                  ragged_queries),
            reach(tile == 1 ? "keys" : "key tiles", &Tensor::column_stride, problem_.keys,
                  ragged_keys)};
  }

  // Holds the sequences to such an axis.
  static void cap_length(RowLayout& layout, int64_t extent, int32_t tile) {
    if (extent == 1) return;
    layout.longest = static_cast<int32_t>(min_of<int64_t>(layout.longest, extent * tile));
  }

  Tensor take_over_scores(const char* name, const oneflash_tensor& argument, DTypes dtypes,
                          int32_t tile) {
    const auto [queries, keys] = score_axes(tile);
    const Tensor tensor =
        take(name, argument, dtypes, {batch_.or_one(), heads_.or_one(), queries, keys});
    cap_length(problem_.queries, argument.shape[2], tile);
    cap_length(problem_.keys, argument.shape[3], tile);
    return tensor;
  }

  void read_mask_lists() {
    const std::array<Axis, 2> sides = score_axes(kMaskTile);
    const Axis pair{"begin and end", &Tensor::column_stride, 2, 2};
    const auto take_lists = [&](const char* name, const oneflash_tensor& argument, Axis tiles,
                                RowLayout& layout) {
      tiles.stride = &Tensor::row_stride;
      tiles.broadcasts = false;
      const Tensor lists =
          take(name, argument, {DType::kI32}, {batch_.or_one(), heads_.or_one(), tiles, pair});
      layout.longest =
          static_cast<int32_t>(min_of<int64_t>(layout.longest, argument.shape[2] * kMaskTile));
      return lists;
    };
    TileMask& mask = problem_.tile_mask;
    mask.tiles = take_lists("mask_query_lists", call_.mask_query_lists, sides[0], problem_.queries);
    mask.key_lists = take_lists("mask_key_lists", call_.mask_key_lists, sides[1], problem_.keys);
    const Tensor entries = take("mask_entries", call_.mask_entries, {DType::kI32},
                                {{"count", &Tensor::row_stride, 0, INT32_MAX},
                                 {"tile and state", &Tensor::column_stride, 2, 2}});
    mask.entries = static_cast<const TileMask::Entry*>(entries.data);
    mask.entry_count = last_extent(call_.mask_entries, 1);
    if ((mask.entry_count > 0 && entries.column_stride != 1) ||
        (mask.entry_count > 1 && entries.row_stride != 2)) {
      refuse(Argument{"mask_entries"}, " has strides (", entries.row_stride, ", ",
             entries.column_stride, "); it must be contiguous");
    }
  }

  void read_masks() {
    TileMask& mask = problem_.tile_mask;
    mask.is_sparse = has(ONEFLASH_SPARSE_MASK);
    mask.is_fine = has(ONEFLASH_FINE_MASK);
    if (given(call_.mask)) problem_.mask = take_over_scores("mask", call_.mask, {DType::kBool}, 1);
    require("mask_query_lists", call_.mask_query_lists, "mask_entries", call_.mask_entries);
    require("mask_key_lists", call_.mask_key_lists, "mask_entries", call_.mask_entries);
    const bool is_listed = given(call_.mask_entries);
    if (!is_listed) require("mask_bits", call_.mask_bits, "mask_tiles", call_.mask_tiles);
    if (!is_listed && !given(call_.mask_tiles)) return;
    if (given(call_.mask) || (is_listed && given(call_.mask_tiles))) {
      refuse(Argument{given(call_.mask) ? "mask" : "mask_tiles"}, " and ",
             Argument{is_listed ? "mask_entries" : "mask_tiles"},
             " are both given; a call takes one of them");
    }
    if (is_listed) {
      read_mask_lists();
    } else {
      mask.tiles = take_over_scores("mask_tiles", call_.mask_tiles, {DType::kI32}, kMaskTile);
    }
    if (!given(call_.mask_bits)) return;
    constexpr int64_t kWords = kMaskTile / 32;
    const Tensor bits = take("mask_bits", call_.mask_bits, {DType::kI32},
                             {{"count", &Tensor::batch_stride, 0, INT32_MAX},
                              kQueries.exactly(kMaskTile),
                              {"words", &Tensor::column_stride, kWords, kWords}});
    mask.bits = static_cast<const uint32_t*>(bits.data);
    mask.count = last_extent(call_.mask_bits, 2);
    if ((mask.count > 0 && (bits.row_stride != kWords || bits.column_stride != 1)) ||
        (mask.count > 1 && bits.batch_stride != kMaskTile * kWords)) {
      refuse(Argument{"mask_bits"}, " has strides (", bits.batch_stride, ", ", bits.row_stride,
             ", ", bits.column_stride, "); it must be contiguous");
    }
  }

  void read_indices() {
    if (!given(call_.indices)) return;
    const Axis count{"count", &Tensor::column_stride, 0, kMaxSequence};
    problem_.indices =
        query_axes_.take("indices", call_.indices, kIntegers, key_heads_.or_one(), count);
    problem_.index_count = last_extent(call_.indices);
  }

  void read_append() {
    require("v_new", call_.v_new, "k_new", call_.k_new);
    require("cu_seqlens_k_new", call_.cu_seqlens_k_new, "k_new", call_.k_new);
    if (!given(call_.k_new)) return;
    require("k_new", call_.k_new, "seqused_k", call_.seqused_k);
    const bool packed = given(call_.cu_seqlens_k_new);
    RowAxes axes{packed, batch_, packed ? kTokens : kRows};
    Append& append = problem_.append;
    append.k = axes.take("k_new", call_.k_new, {problem_.q.dtype}, key_heads_, head_dim_);
    append.layout = axes.fix_to(call_.k_new);
    append.layout.offsets = offsets("cu_seqlens_k_new", call_.cu_seqlens_k_new);
    append.v = axes.take("v_new", call_.v_new, {problem_.q.dtype}, key_heads_, value_dim_);
  }

  void read_rotary() {
    require("rotary_sin", call_.rotary_sin, "rotary_cos", call_.rotary_cos);
    require("rotary_seqlens", call_.rotary_seqlens, "rotary_cos", call_.rotary_cos);
    if (!given(call_.rotary_cos)) return;
    require("rotary_cos", call_.rotary_cos, "k_new", call_.k_new);
    const Axis positions{"positions", &Tensor::row_stride, 0, INT32_MAX};
    const Axis pairs{"rotary dim / 2", &Tensor::column_stride, 1, problem_.head_dim / 2};
    Append& append = problem_.append;
    append.cos = take("rotary_cos", call_.rotary_cos, kFloats, {positions, pairs});
    append.rotary_rows = last_extent(call_.rotary_cos, 1);
    append.rotary_dim = 2 * last_extent(call_.rotary_cos);
    append.sin =
        take("rotary_sin", call_.rotary_sin, {append.cos.dtype},
             {positions.exactly(append.rotary_rows), pairs.exactly(append.rotary_dim / 2)});
    append.positions = per_sequence("rotary_seqlens", call_.rotary_seqlens);
    append.interleaved = has(ONEFLASH_ROTARY_INTERLEAVED);
    append.queries_advance = problem_.window.bounded();
  }

  Tensor take_like_bias(DTypes dtypes, Access access) const {
    const int64_t* shape = call_.bias.shape;
    return take("dbias", call_.dbias, dtypes,
                {kBatch.exactly(shape[0]), kHeads.exactly(shape[1]), kQueries.exactly(shape[2]),
                 kKeys.exactly(shape[3])},
                access);
  }

  void read_tangents() {
    if (backward_ || has(ONEFLASH_MAX_SCORES)) {
      refuse("flags has ONEFLASH_TANGENTS, but only a forward pass that makes out takes it");
    }
    if (given(call_.indices)) {
      fail(ONEFLASH_UNSUPPORTED, Argument{"indices"}, " is given, so the call has no tangents");
    }
    if (given(call_.delta)) {
      refuse(Argument{"delta"}, " is given, but only the backward pass takes it");
    }
    const DTypes dtype{problem_.q.dtype};
    Gradients& tangent = problem_.grad;
    problem_.has_tangents = true;
    tangent.dout = query_axes_.take("dout", call_.dout, dtype, heads_, value_dim_, Access::kWrite);
    if (given(call_.dlse)) {
      tangent.dlse = query_axes_.take_statistic("dlse", call_.dlse, heads_, Access::kWrite);
    }
    if (given(call_.dq)) tangent.dq = query_axes_.take("dq", call_.dq, dtype, heads_, head_dim_);
    if (given(call_.dk)) tangent.dk = key_axes_.take("dk", call_.dk, dtype, key_heads_, head_dim_);
    if (given(call_.dv)) tangent.dv = key_axes_.take("dv", call_.dv, dtype, key_heads_, value_dim_);
    require("dsinks", call_.dsinks, "sinks", call_.sinks);
    tangent.dsinks = take_if_given("dsinks", call_.dsinks, kFloats, {heads_});
    require("dbias", call_.dbias, "bias", call_.bias);
    if (given(call_.dbias)) tangent.dbias = take_like_bias(kFloats, Access::kRead);
  }

  void read_gradients() {
    const DTypes dtype{problem_.q.dtype};
    Gradients& grad = problem_.grad;
    grad.dout = query_axes_.take("dout", call_.dout, dtype, heads_, value_dim_);
    grad.dq = query_axes_.take("dq", call_.dq, dtype, heads_, head_dim_, Access::kWrite);
    grad.dk = key_axes_.take("dk", call_.dk, dtype, key_heads_, head_dim_, Access::kWrite);
    grad.dv = key_axes_.take("dv", call_.dv, dtype, key_heads_, value_dim_, Access::kWrite);
    if (given(call_.dlse)) {
      grad.dlse = query_axes_.take_statistic("dlse", call_.dlse, heads_, Access::kRead);
    }
    if (given(call_.delta)) {
      grad.delta = query_axes_.take_statistic("delta", call_.delta, heads_, Access::kWrite);
    }
    require("dsinks", call_.dsinks, "sinks", call_.sinks);
    grad.dsinks = take_if_given("dsinks", call_.dsinks, kFloat32, {heads_}, Access::kWrite);
    require("dbias", call_.dbias, "bias", call_.bias);
    if (!given(call_.dbias)) return;
    // Its elements overlap on purpose.
    const bool by_distance = call_.dbias.rank == 4 && call_.dbias.dtype == ONEFLASH_FLOAT32 &&
                             call_.dbias.stride[2] == -1 && call_.dbias.stride[3] == 1 &&
                             call_.dbias.shape[2] > 1 && call_.dbias.shape[3] > 1;
    grad.dbias =
        take_like_bias({problem_.bias.dtype}, by_distance ? Access::kRead : Access::kWrite);
    if (by_distance && call_.device.type == ONEFLASH_CPU) {
      fail(ONEFLASH_UNSUPPORTED, Argument{"dbias"},
           " has an element for each diagonal, which a CPU cannot sum");
    }
    const int64_t* shape = call_.bias.shape;
    for (int axis = 0; axis < 4; ++axis) grad.dbias_shape[axis] = static_cast<int32_t>(shape[axis]);
  }

  const oneflash_attention& call_;
  bool backward_;
  bool differentiates_;
  Problem problem_{};
  RowAxes query_axes_{};
  RowAxes key_axes_{};
  Axis batch_{};
  Axis heads_{};
  Axis key_heads_{};
  Axis head_dim_{};
  Axis value_dim_{};
};

}  // namespace

Problem normalise(const oneflash_attention& call, oneflash_pass pass) {
  return AttentionReader(call, pass).read();
}

MergeProblem normalise(const oneflash_merge_args& call) {
  check_flags(call.flags, ONEFLASH_EMPTY_LSE_POSITIVE);
  const Axis any_parts{"parts", &Tensor::batch_stride, 0, INT32_MAX};
  const Axis any_rows{"rows", &Tensor::row_stride, 0, kMaxSpan};
  MergeProblem problem{.empty_lse = empty_lse(call.flags)};
  problem.outs = take("outs", call.outs, kFloats, {any_parts, any_rows, kHeads, kValueDim});
  problem.parts = last_extent(call.outs, 3);
  problem.rows = call.outs.shape[1];
  problem.heads = last_extent(call.outs, 1);
  problem.dim = last_extent(call.outs);
  const Axis rows = any_rows.exactly(problem.rows);
  const Axis heads = kHeads.exactly(problem.heads);
  problem.lses = take("lses", call.lses, kFloat32, {any_parts.exactly(problem.parts), rows, heads});
  problem.out =
      take("out", call.out, kFloats, {rows, heads, kValueDim.exactly(problem.dim)}, Access::kWrite);
  problem.lse = take_if_given("lse", call.lse, kFloat32, {rows, heads}, Access::kWrite);
  return problem;
}

DropoutMaskProblem normalise(const oneflash_dropout_args& call) {
  check_flags(call.flags, 0);
  const Tensor keep =
      take("keep", call.keep, {DType::kBool}, {kBatch, kHeads, kQueries, kKeys}, Access::kWrite);
  return {.batch = last_extent(call.keep, 3),
          .heads = last_extent(call.keep, 2),
          .queries = last_extent(call.keep, 1),
          .keys = last_extent(call.keep),
          .dropout = take_dropout(call.dropout, call.rng_state),
          .keep = keep};
}

}  // namespace oneflash::api
