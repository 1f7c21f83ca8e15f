// The one description of an attention call that every back end works from. It is validated before
// it is made, except for the values inside index arrays, and is passed to kernels as it stands.
#pragma once

#include "core/portable.h"
#include "core/score_mod.h"

namespace oneflash {

// The values are those of oneflash_dtype.
enum class DType : int32_t { kAbsent, kF32, kF16, kBF16, kE4M3, kI32, kI64, kBool };

inline constexpr const char* kDTypeNames[] = {"absent",      "float32", "float16", "bfloat16",
                                              "float8_e4m3", "int32",   "int64",   "bool"};
constexpr const char* name_of(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

OF_PORTABLE constexpr int32_t bytes_of(DType dtype) {
  if (dtype == DType::kI64) return 8;
  if (dtype == DType::kF32 || dtype == DType::kI32) return 4;
  return dtype == DType::kF16 || dtype == DType::kBF16 ? 2 : 1;
}

inline constexpr int32_t kMaxHeadDim = 1024;
inline constexpr int32_t kMaxHeads = 65535;
inline constexpr int32_t kMaxSequence = 1 << 30;
inline constexpr int32_t kMaskTile = 128;

// Any array of a call, with its strides (in elements) sorted by meaning. The stride of an axis that
// the array lacks, or has with extent 1, is 0: so a packed tensor has no batch stride, and lse no
// column stride. Columns are a head's features; for a bias or a mask they are the keys.
struct Tensor {
  void* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t head_stride;
  int64_t column_stride;
  DType dtype;

  OF_PORTABLE constexpr bool present() const { return dtype != DType::kAbsent; }

  OF_PORTABLE constexpr int64_t offset(int64_t batch, int64_t row, int64_t head,
                                       int64_t column = 0) const {
    return batch * batch_stride + row * row_stride + head * head_stride + column * column_stride;
  }

  template <typename T>
  OF_PORTABLE T* at(int64_t batch, int64_t row, int64_t head, int64_t column = 0) const {
    return static_cast<T*>(data) + offset(batch, row, head, column);
  }
  bool operator==(const Tensor&) const = default;
};

// A vector or matrix of int32 or int64.
struct IndexArray {
  const void* data;
  int64_t stride;
  int64_t column_stride;
  DType dtype;

  OF_PORTABLE constexpr bool present() const { return dtype != DType::kAbsent; }

  OF_PORTABLE int64_t operator()(int64_t index, int64_t column = 0) const {
    const int64_t offset = index * stride + column * column_stride;
    return dtype == DType::kI64 ? static_cast<const int64_t*>(data)[offset]
                                : static_cast<const int32_t*>(data)[offset];
  }
  bool operator==(const IndexArray&) const = default;
};

// How the rows of a tensor are shared out among the sequences.
struct RowLayout {
  IndexArray offsets;  // present when packed
  IndexArray used;     // the rows in use, where that is not all of them
  int32_t rows;        // the row extent: all tokens if packed, a page's rows if paged
  int32_t entries;     // the batch extent: 1 if packed, the page count if paged
  int32_t longest;     // no valid sequence is longer: see SequenceSpan::valid

  OF_PORTABLE constexpr bool packed() const { return offsets.present(); }
  bool operator==(const RowLayout&) const = default;
};

// Which keys a query sees by position alone. Causal is `right == 0`.
struct Window {
  static constexpr int32_t kUnbounded = kMaxSequence;

  int32_t left = kUnbounded;
  int32_t right = kUnbounded;
  int32_t chunk = 0;      // 0 for none
  bool top_left = false;  // a query's position is its index, whatever the lengths

  OF_PORTABLE constexpr bool has_sides() const { return left != kUnbounded || right != kUnbounded; }
  OF_PORTABLE constexpr bool bounded() const { return has_sides() || chunk != 0; }
  bool operator==(const Window&) const = default;
};

// A mask in tiles of kMaskTile x kMaskTile.
struct TileMask {
  static constexpr int32_t kHidden = 0;
  static constexpr int32_t kVisible = 1;
  static constexpr int32_t kFirstPartial = 2;

  struct Entry {
    int32_t tile;
    int32_t state;
  };

  // int32. A table, whose rows are query tiles and columns key tiles; or with `key_lists`, the
  // bounds in `entries` of each query tile's list.
  Tensor tiles;
  Tensor key_lists;
  const Entry* entries;
  const uint32_t* bits;  // (count, kMaskTile, kMaskTile / 32)
  // A GPU's own, for kernels that skip blocks of 64 x 64. For each pattern of `bits`, bits 2n and
  // 2n + 1 are the state of its quarter n.
  const uint8_t* quarters;
  int32_t entry_count;
  int32_t count;   // a tile that refers outside `bits` is hidden
  bool is_sparse;  // see ONEFLASH_SPARSE_MASK
  bool is_fine;    // see ONEFLASH_FINE_MASK

  OF_PORTABLE constexpr bool is_listed() const { return key_lists.present(); }
  bool operator==(const TileMask&) const = default;
};

struct Dropout {
  IndexArray rng_state;     // seed and offset
  uint32_t threshold = 0;   // see core/dropout.h; 0 for no dropout
  float keep_scale = 1.0F;  // 1 / (1 - share dropped)

  OF_PORTABLE constexpr bool active() const { return threshold != 0; }
  bool operator==(const Dropout&) const = default;
};

struct Cache {
  IndexArray block_table;
  IndexArray batch_index;
  IndexArray leftpad;
  int32_t table_rows;
  int32_t table_columns;

  OF_PORTABLE constexpr bool paged() const { return block_table.present(); }
  bool operator==(const Cache&) const = default;
};

// New keys and values, which a forward call writes into k and v before it attends.
struct Append {
  Tensor k;
  Tensor v;
  RowLayout layout;
  Tensor cos;  // rows are positions
  Tensor sin;
  IndexArray positions;  // takes the place of the cache's lengths
  int32_t rotary_dim;    // 0 for no rotary
  int32_t rotary_rows;
  bool interleaved;
  bool queries_advance;  // query t is rotated to position + t, and not all to `position`

  OF_PORTABLE constexpr bool present() const { return k.present(); }
  bool operator==(const Append&) const = default;
};

// In forward mode they are tangents: see ONEFLASH_TANGENTS.
struct Gradients {
  Tensor dout;
  Tensor dlse;
  Tensor dq;
  Tensor dk;
  Tensor dv;
  Tensor delta;
  Tensor dsinks;
  Tensor dbias;
  Tensor row_factors;  // a GPU's own, with adjacent rows: see kernels/simt/renormalise.cuh
  Tensor mean_keys;    // likewise: of each sequence and key head, padded to a multiple of 8 columns
  int32_t dbias_shape[4];  // (batch, heads, queries, keys): it may reach past every sequence

  bool operator==(const Gradients&) const = default;
};

// The kinds of core/score_mod.h.
using PositiveScalar = float;
using PerHead = Tensor;
using PerScore = Tensor;
OF_PORTABLE constexpr bool is_given(float scalar) { return scalar != 0.0F; }
OF_PORTABLE constexpr bool is_given(const Tensor& tensor) { return tensor.present(); }

struct Problem {
  int32_t batch;
  int32_t heads;
  int32_t kv_heads;
  int32_t group;  // heads / kv_heads
  int32_t head_dim;
  int32_t value_dim;
  RowLayout queries;
  RowLayout keys;
  Window window;
  float scale;
  float empty_lse;  // an infinity
  int32_t num_splits;
  bool deterministic;
  bool center_keys;
  bool subtracts_mean_key;  // see core/mean_key.h
  bool may_sum_dk_dv;
  bool finds_max_scores;  // into lse, and there is no out
  bool has_tangents;

  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  Tensor lse;
  Gradients grad;

#define OF_FIELD(field, feature, kind) kind field;
  OF_SCORE_MODS(OF_FIELD)
#undef OF_FIELD
  Tensor sinks;
  Dropout dropout;
  Tensor mask;
  TileMask tile_mask;

  Tensor indices;  // the head axis counts key heads; see core/key_list.h
  int32_t index_count;

  Cache cache;
  Append append;
  Tensor qv;
  Tensor q_descale;  // the head axis counts key heads
  Tensor k_descale;
  Tensor v_descale;

  OF_PORTABLE constexpr bool is_backward() const { return grad.dout.present() && !has_tangents; }

  // As in MLA, where V is the first columns of K.
  OF_PORTABLE constexpr bool values_are_in_keys() const {
    return k.data == v.data && value_dim <= head_dim && k.batch_stride == v.batch_stride &&
           k.row_stride == v.row_stride && k.head_stride == v.head_stride &&
           k.column_stride == v.column_stride;
  }

  // As a padding mask given as a bias is.
  OF_PORTABLE constexpr bool bias_is_per_key() const {
    return bias.present() && bias.row_stride == 0;
  }

  // Whether dbias has one element for each diagonal of the scores.
  OF_PORTABLE constexpr bool dbias_is_by_distance() const {
    return grad.dbias.row_stride == -1 && grad.dbias.column_stride == 1;
  }
  // Whether several scores add into one element of dbias.
  OF_PORTABLE constexpr bool dbias_is_shared() const {
    const int32_t* shape = grad.dbias_shape;
    return grad.dbias.present() &&
           (dbias_is_by_distance() || shape[0] < batch || shape[1] < heads ||
            shape[2] < queries.longest || shape[3] < keys.longest);
  }

  bool operator==(const Problem&) const = default;
};

// oneflash_merge. The batch axis of `outs` and `lses` counts the parts.
struct MergeProblem {
  int32_t parts;
  int64_t rows;
  int32_t heads;
  int32_t dim;
  float empty_lse;
  Tensor outs;
  Tensor lses;
  Tensor out;
  Tensor lse;
};

// oneflash_dropout_mask.
struct DropoutMaskProblem {
  int32_t batch;
  int32_t heads;
  int32_t queries;
  int32_t keys;
  Dropout dropout;
  Tensor keep;
};

}  // namespace oneflash
