// The operations on tiles that are compiled once for each instruction set (simd/). The rest of the
// back end is compiled once, and reaches them through a table.
//
// A tile of scores has a row for each key, and a column, or lane, for each (query, head). So
// softmax works on whole vectors, with no sums across one.
#pragma once

#include "core/dropout.h"
#include "core/problem.h"

namespace oneflash::cpu {

inline constexpr int32_t kLanes = 64;         // the most lanes in a tile
inline constexpr int32_t kKeyBlock = 128;     // the most keys in a tile
inline constexpr int32_t kLine = 16;          // floats in a cache line, and in the widest vector
inline constexpr int32_t kGranule = 32;       // keys and features are padded with zeros to this
inline constexpr int32_t kStreamedLanes = 8;  // with no more, keys are used where they lie

// Floats in scratch memory. Rows are aligned to kLine, and have room for a multiple of kGranule.
struct Matrix {
  float* data;
  int32_t pitch;
  int32_t rows;
  int32_t columns;

  OF_PORTABLE float* row(int64_t index) const { return data + index * pitch; }
  OF_PORTABLE Matrix sized(int32_t height, int32_t width) const {
    return {data, pitch, height, width};
  }
  OF_PORTABLE Matrix slice(int32_t first, int32_t count) const {
    return {row(first), pitch, count, columns};
  }
};

// Stands for a row that must not be read. It is zeros in every type, whatever the stride.
alignas(64) inline constexpr float kZeroRow[kMaxHeadDim] = {};

// Rows in the caller's memory.
struct Rows {
  const void* const* starts;
  int32_t count;
  int32_t columns;
  int64_t column_stride;
  DType dtype;
};

// A factor of a product, in 32-bit words that each hold one float or two bfloat16 of the depth.
struct Operand {
  const float* data;
  int32_t pitch;        // between rows of the product (left factor) or its columns (right factor)
  int32_t depth_pitch;  // between the words that are summed over
  int32_t depth;        // in words
};

// The online softmax of each lane. Weights are e^(score - reference), and the reference is at or
// somewhat below the largest score so far.
struct alignas(64) Softmax {
  float reference[kLanes];
  float sum[kLanes];
  float retained[kLanes];  // what the latest step multiplied the earlier weights by
};

// The keys and values that come next, which products fetch into the cache a row at a time. Between
// the rows of one head lie those of all others, so the hardware does not foresee them.
struct Lookahead {
  Rows keys;
  Rows values;
  int32_t fetched;
};

// One way to multiply tiles. The packing functions may write their result to `buffer`.
struct Multiplier {
  int32_t values_in_word;
  Operand (*pack_across)(const Matrix& matrix, const Matrix& buffer);  // depth along each row
  Operand (*pack_down)(const Matrix& matrix, const Matrix& buffer);    // depth along each column
  // As pack_down, for a left factor that is kKeyBlock deep at most.
  Operand (*pack_transposed)(const Matrix& matrix, const Matrix& buffer);
  // result = scale * left * right + retained * result, where `retained` has a factor for each
  // column, or is null to overwrite. `right.pitch` is 1.
  void (*multiply)(const Operand& left, const Operand& right, float scale, const float* retained,
                   const Matrix& result, Lookahead& ahead);
  // The product and a softmax step that keeps the references, in one pass. Returns false, and
  // leaves `softmax` as it was, if they are not yet set or the scores have outgrown them.
  bool (*multiply_and_weigh)(const Operand& left, const Operand& right, float scale,
                             Softmax& softmax, const Matrix& weights, Lookahead& ahead);
  // If not null, a thread calls these before its first product and after its last.
  void (*enter)();
  void (*leave)();
};

// What the lanes of a tile stand for. Those past `count` repeat the last.
struct alignas(64) Lanes {
  int32_t query[kLanes];
  int32_t head[kLanes];
  int32_t first_key[kLanes];  // the keys that the window shows
  int32_t end_key[kLanes];
  float slope[kLanes];           // with ALiBi
  DropoutStream random[kLanes];  // with dropout
  int32_t count;
  Range seen_by_any;
  Range seen_by_all;
};

// Functions may read and write a matrix up to the next multiple of kLine columns.
struct Kernels {
  Multiplier float32;
  Multiplier bfloat16;  // the same, unless the processor is faster with bfloat16 factors

  void (*widen)(const Rows& rows, const Matrix& result);  // pads each row to kGranule
  void (*narrow)(const Matrix& matrix, const Rows& rows);
  void (*transpose)(const Matrix& matrix, const Matrix& result);  // in squares of up to kLine

  void (*add)(const Matrix& matrix, const Matrix& terms);
  void (*scale)(const Matrix& matrix, const Matrix& factors);
  void (*scale_rows)(const Matrix& matrix, const float* factors);

  // `key` is that of the first row of `scores`. `derivative` may be null.
  void (*softcap)(const Matrix& scores, float cap, const Matrix* derivative);
  void (*alibi)(const Matrix& scores, const Lanes& lanes, int32_t key, int32_t shift);
  void (*hide_outside_window)(const Matrix& scores, const Lanes& lanes, int32_t key);
  void (*hide_where_zero)(const Matrix& scores, const Matrix& mask);
  // Writes 0 or `kept`. `key` and the number of rows are multiples of 16.
  void (*draw_dropout)(const Matrix& factors, const Lanes& lanes, int32_t key, uint32_t threshold,
                       float kept);

  void (*softmax_step)(const Matrix& scores, Softmax& softmax);
  void (*probabilities)(const Matrix& scores, const float* lse);
  // gradient = probabilities * (gradient - delta)
  void (*softmax_gradient)(const Matrix& gradient, const Matrix& probabilities, const float* delta);
  void (*add_lane_products)(const Matrix& left, const Matrix& right, float* sums);
  // The dot product of each pair of rows, of which there are a multiple of kLine.
  void (*dot_rows)(const Matrix& left, const Matrix& right, float* dots);

  // The two products of a tile with few lanes, straight from contiguous rows of a multiple of kLine
  // columns. `queries` and `result` have a row for each lane. Both fetch `ahead` into the cache.
  void (*stream_keys)(const Rows& keys, const Rows& ahead, const Matrix& queries, float scale,
                      bool accumulate, const Matrix& scores);
  void (*stream_values)(const Rows& values, const Rows& ahead, const Matrix& weights,
                        const float* retained, const Matrix& result);
};

// Those of the best instruction set, or of the one that ONEFLASH_CPU_ISA names.
const Kernels& choose_kernels();

}  // namespace oneflash::cpu
