// What happens to a tile between its products: score options, softmax and their gradients.
#pragma once

#include "cpu/simd/vector.h"

namespace oneflash::cpu::ONEFLASH_ISA {

// Replaces each vector by change(vector, row, column). Matrices are copied, here and by the
// callers, so that the compiler knows that no store alters them.
template <typename Change>
OF_PORTABLE void update(const Matrix matrix, const Change change) {
  for (int32_t row = 0; row < matrix.rows; ++row) {
    for (int32_t column = 0; column < matrix.columns; column += kWidth) {
      float* place = matrix.row(row) + column;
      store(place, change(load(place), row, column));
    }
  }
}

inline void add(const Matrix& matrix, const Matrix& terms) {
  update(matrix, [terms](Floats value, int32_t row, int32_t column) {
    return value + load(terms.row(row) + column);
  });
}

inline void scale(const Matrix& matrix, const Matrix& factors) {
  update(matrix, [factors](Floats value, int32_t row, int32_t column) {
    return value * load(factors.row(row) + column);
  });
}

inline void scale_rows(const Matrix& matrix, const float* factors) {
  update(matrix, [factors](Floats value, int32_t row, int32_t) { return value * factors[row]; });
}

inline void softcap(const Matrix& scores, float cap, const Matrix* derivative) {
  update(scores, [=, inverse = 1 / cap](Floats score, int32_t row, int32_t column) {
    const Floats share = tanh_of(score * inverse);
    if (derivative != nullptr) store(derivative->row(row) + column, 1.0F - share * share);
    return share * cap;
  });
}

inline void alibi(const Matrix& scores, const Lanes& lanes, int32_t key, int32_t shift) {
  update(scores, [&lanes, key, shift](Floats score, int32_t row, int32_t lane) {
    // Unsigned, since the distance to a key of the padding may wrap.
    const Words distance = load<Words>(lanes.query + lane) + static_cast<uint32_t>(shift) -
                           static_cast<uint32_t>(key + row);
    const Floats length = magnitude(__builtin_convertvector(bits_as<Ints>(distance), Floats));
    return score - load(lanes.slope + lane) * length;
  });
}

inline void hide_outside_window(const Matrix& scores, const Lanes& lanes, int32_t key) {
  update(scores, [&lanes, key](Floats score, int32_t row, int32_t lane) {
    const Floats late = key + row >= load<Ints>(lanes.first_key + lane) ? score : splat(-kInfinity);
    return key + row < load<Ints>(lanes.end_key + lane) ? late : splat(-kInfinity);
  });
}

inline void hide_where_zero(const Matrix& scores, const Matrix& mask) {
  update(scores, [mask](Floats score, int32_t row, int32_t lane) {
    return load(mask.row(row) + lane) != 0.0F ? score : splat(-kInfinity);
  });
}

// The compiler vectorises the loop over the lanes.
inline void draw_dropout(const Matrix& factors, const Lanes& lanes, int32_t key, uint32_t threshold,
                         float kept) {
  const int32_t columns = round_up(factors.columns, kLine);
  for (int32_t row = 0; row < factors.rows; ++row) {
    if ((row & 8) != 0) continue;
    float* __restrict near = factors.row(row);
    float* __restrict far = factors.row(row + 8);
    for (int32_t lane = 0; lane < columns; ++lane) {
      const int32_t query = lanes.query[lane];
      const DropoutBlock block = lanes.random[lane].block(query & ~8, key + row);
      const DropoutBlock half{{(query & 8) == 0 ? block.word[0] : block.word[1], 0}};
      near[lane] = half.keeps(0, 0, threshold) ? kept : 0.0F;
      far[lane] = half.keeps(0, 1, threshold) ? kept : 0.0F;
    }
  }
}

inline void softmax_step(const Matrix& tile, Softmax& softmax) {
  constexpr int kChains = 4;  // independent ones, to hide latency
  const Matrix scores = tile;
  for (int32_t lane = 0; lane < scores.columns; lane += kWidth) {
    const Floats before = load(softmax.reference + lane);
    Floats maxima[kChains] = {before, before, before, before};
    for (int32_t row = 0; row < scores.rows; row += kChains) {
      OF_UNROLL
      for (int i = 0; i < kChains; ++i) {
        maxima[i] = larger(load(scores.row(row + i) + lane), maxima[i]);
      }
    }
    const Floats maximum = larger(larger(maxima[0], maxima[1]), larger(maxima[2], maxima[3]));
    const Floats base = maximum == -kInfinity ? Floats{} : maximum;
    Floats sums[kChains] = {};
    for (int32_t row = 0; row < scores.rows; row += kChains) {
      OF_UNROLL
      for (int i = 0; i < kChains; ++i) {
        float* place = scores.row(row + i) + lane;
        const Floats weight = exp_of_negative(load(place) - base);
        store(place, weight);
        sums[i] += weight;
      }
    }
    const Floats retained = exp_of_negative(before - base);
    store(softmax.reference + lane, maximum);
    store(softmax.retained + lane, retained);
    store(softmax.sum + lane,
          load(softmax.sum + lane) * retained + ((sums[0] + sums[1]) + (sums[2] + sums[3])));
  }
}

// A huge score may round above its lse. Its probability stays 1.
inline void probabilities(const Matrix& scores, const float* lse) {
  update(scores, [lse](Floats score, int32_t, int32_t lane) {
    return exp_of_negative(smaller(Floats{}, score - load(lse + lane)));
  });
}

inline void softmax_gradient(const Matrix& gradient, const Matrix& weights, const float* delta) {
  update(gradient, [weights, delta](Floats value, int32_t row, int32_t lane) {
    return load(weights.row(row) + lane) * (value - load(delta + lane));
  });
}

inline void add_lane_products(const Matrix& left, const Matrix& right, float* sums) {
  for (int32_t lane = 0; lane < left.columns; lane += kWidth) {
    Floats sum{};
    for (int32_t row = 0; row < left.rows; ++row) {
      sum += load(left.row(row) + lane) * load(right.row(row) + lane);
    }
    store(sums + lane, load(sums + lane) + sum);
  }
}

inline void dot_rows(const Matrix& left, const Matrix& right, float* dots) {
  for (int32_t first = 0; first < left.rows; first += kWidth) {
    Floats sums[kWidth] = {};
    for (int row = 0; row < kWidth; ++row) {
      for (int32_t column = 0; column < left.columns; column += kWidth) {
        sums[row] += load(left.row(first + row) + column) * load(right.row(first + row) + column);
      }
    }
    store(dots + first, sum_each(sums));
  }
}

}  // namespace oneflash::cpu::ONEFLASH_ISA
