// The products of decoding, where a few lanes meet many keys. Vectors run along the features, and
// each key and value is read from memory once, while later ones are being fetched.
#pragma once

#include "cpu/simd/convert.h"

namespace oneflash::cpu::ONEFLASH_ISA {

inline constexpr int kLanesAtOnce = 4;

struct Stream {
  Rows rows;
  Rows ahead;
  Matrix features;  // a row for each lane
  Matrix scores;    // a row for each key
};

// Calls body(count, first) on runs of 4, 2 and 1 lanes. The first run also fetches ahead.
template <typename Body>
OF_PORTABLE void for_lane_runs(int32_t lanes, const Body& body) {
  int32_t lane = 0;
  for (; lanes - lane >= kLanesAtOnce; lane += kLanesAtOnce) {
    body(std::integral_constant<int, kLanesAtOnce>{}, lane);
  }
  for (; lanes - lane >= 2; lane += 2) body(std::integral_constant<int, 2>{}, lane);
  if (lane < lanes) body(std::integral_constant<int, 1>{}, lane);
}

template <typename Type, int kCount>
[[gnu::noinline]] void dot_keys(const Stream stream, int32_t lane, float scale, bool accumulate) {
  constexpr int kKeys = kWidth / kCount;  // so that the sums make up one vector
  const int32_t ahead_bytes = stream.ahead.columns * bytes_of(stream.ahead.dtype);
  for (int32_t key = 0; key < stream.rows.count; key += kKeys) {
    for (int32_t row = key; lane == 0 && row < min_of(key + kKeys, stream.ahead.count); ++row) {
      prefetch(stream.ahead.starts[row], 0, ahead_bytes);
    }
    Floats sums[kWidth] = {};
    int32_t column = 0;
    do {
      OF_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        const Floats values = load_as<Type>(stream.rows.starts[key + k], column);
        OF_UNROLL
        for (int l = 0; l < kCount; ++l) {
          sums[k * kCount + l] += values * load(stream.features.row(lane + l) + column);
        }
      }
      column += kWidth;
    } while (column < stream.rows.columns);
    float dots[kWidth];
    store(dots, sum_each(sums) * scale);
    OF_UNROLL
    for (int k = 0; k < kKeys; ++k) {
      float* scores = stream.scores.row(key + k) + lane;
      for (int l = 0; accumulate && l < kCount; ++l) dots[k * kCount + l] += scores[l];
      std::memcpy(scores, &dots[k * kCount], kCount * sizeof(float));
    }
  }
}

template <typename Type, int kCount, int kVectors>
[[gnu::noinline]] void weigh_values(const Stream stream, int32_t lane, int32_t column,
                                    const float* retained) {
  // The passes over the columns share out the fetching; the last takes what is left.
  const int32_t bytes = bytes_of(stream.ahead.dtype);
  const int32_t end = column + kVectors * kWidth;
  const int32_t first_byte = round_up(column * bytes, 64);
  const int32_t end_byte =
      (end == stream.rows.columns ? stream.ahead.columns : min_of(end, stream.ahead.columns)) *
      bytes;
  const int32_t fetched = lane == 0 ? stream.ahead.count : 0;
  Floats sums[kCount][kVectors] = {};
  int32_t key = 0;
  do {
    if (key < fetched) prefetch(stream.ahead.starts[key], first_byte, end_byte);
    const float* weights = stream.scores.row(key) + lane;
    OF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats values = load_as<Type>(stream.rows.starts[key], column + v * kWidth);
      OF_UNROLL
      for (int l = 0; l < kCount; ++l) sums[l][v] += weights[l] * values;
    }
  } while (++key < stream.rows.count);
  OF_UNROLL
  for (int l = 0; l < kCount; ++l) {
    OF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* place = stream.features.row(lane + l) + column + v * kWidth;
      store(place, load(place) * retained[lane + l] + sums[l][v]);
    }
  }
}

inline void stream_keys(const Rows& keys, const Rows& ahead, const Matrix& queries, float scale,
                        bool accumulate, const Matrix& scores) {
  with_float_type(keys.dtype, [&]<typename Type>(Type) {
    for_lane_runs(queries.rows, [&]<typename Count>(Count, int32_t lane) {
      dot_keys<Type, Count::value>({keys, ahead, queries, scores}, lane, scale, accumulate);
    });
  });
}

inline void stream_values(const Rows& values, const Rows& ahead, const Matrix& weights,
                          const float* retained, const Matrix& result) {
  constexpr int kWidest = kRegisters / 2 / kLanesAtOnce;
  const Stream stream{values, ahead, result, weights};
  with_float_type(values.dtype, [&]<typename Type>(Type) {
    for_lane_runs(result.rows, [&]<typename Count>(Count, int32_t lane) {
      int32_t column = 0;
      for (; values.columns - column >= kWidest * kWidth; column += kWidest * kWidth) {
        weigh_values<Type, Count::value, kWidest>(stream, lane, column, retained);
      }
      for (; column < values.columns; column += kWidth) {
        weigh_values<Type, Count::value, 1>(stream, lane, column, retained);
      }
    });
  });
}

}  // namespace oneflash::cpu::ONEFLASH_ISA
