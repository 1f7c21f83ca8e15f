// The layers that flash-attn ships beside attention, which only move memory. They are not part of
// the C interface: python/oneflash/_torch/layers checks the arguments, and fills in these structs.
// Every tensor has 16 or 32 bits, and a column stride of 1.
#pragma once

#include "core/problem.h"

namespace oneflash {

enum class Layer : int32_t { kRotary, kCrossEntropy, kNorm };

// Turns each pair of features (a, b) into (a cos - b sin, a sin + b cos), and copies the others.
struct RotaryProblem {
  Tensor x;
  Tensor out;  // may be x
  Tensor cos;  // (positions, pairs). A position outside them gives NaN
  Tensor sin;
  IndexArray cu_seqlens;  // rows of no sequence are not turned
  IndexArray offsets;     // added to the positions of each sequence
  int32_t offset;         // and to those of all
  int32_t sequences;
  int32_t entries;
  int32_t rows;
  int32_t heads;
  int32_t dim;
  int32_t pairs;
  int32_t positions;
  int32_t interleaved;  // a pair is (2m, 2m + 1), not (m, m + pairs)
  float direction;      // 1 or -1
};

// With z = scale * logits, the forward gives each row's
//   lse = log sum exp z      target = (1 - smoothing) z[label] + smoothing * sum z / all_classes
// The backward is that of lse - target + z_weight * lse^2, given the lse over all classes.
struct CrossEntropyProblem {
  Tensor logits;
  Tensor lse;  // float32, like the next two
  Tensor target;
  Tensor dlosses;
  Tensor dlogits;  // may be the logits. Absent in the forward
  IndexArray labels;
  int64_t ignore_index;
  int64_t first_class;  // of these logits, where several ranks share the classes
  int32_t rows;
  int32_t classes;
  float scale;
  float smoothing;
  float smoothing_of_class;  // smoothing / all_classes
  float z_weight;
};

// total = dropout(x * rowscale) + residual
// out = (total - mean) * rstd * (weight + weight_shift) + bias
// The backward reads total, stats and `out` as its gradient, and writes those of x and residual.
struct NormProblem {
  Tensor x;
  Tensor residual;  // any of these may be absent, but for x, out and weight
  Tensor total;
  Tensor out;
  Tensor weight;
  Tensor bias;
  Tensor rowscale;
  Tensor stats;    // float32 (rows, 2): mean and rstd
  Tensor keep;     // bool: the forward exports its dropout mask here
  Tensor dtotal;   // what reaches total by other ways than out
  Tensor dweight;  // float32 (partials, columns), to be summed. Absent in the forward
  Tensor dbias;
  IndexArray rng_state;
  int32_t rows;
  int32_t columns;
  int32_t partials;
  int32_t is_rms;  // the mean counts as 0
  float eps;
  float weight_shift;
  float dropout;
};

}  // namespace oneflash
