// Finds each sequence's mean keys; see core/mean_key.h. It is a part of delta's launch.
#pragma once

#include "core/mean_key.h"
#include "kernels/common/grid.cuh"

namespace oneflash::common {

// A group of lanes takes a key head, or 256 columns of a wide one. Each lane has eight columns of
// some of the keys. The first few keys decide whether the rest are read.
template <DType kType>
class MeanKeys {
 public:
  // A warp takes a piece.
  OF_DEVICE static void find(const Problem& problem, const MeanKeyParams& params, int64_t piece) {
    const int across = 1 << params.log2_across;
    const int lanes = across << params.log2_ways;
    const auto group = static_cast<int32_t>(min_of<int64_t>(
        (32 * piece + tile::lane()) >> (params.log2_across + params.log2_ways), params.groups - 1));
    const int32_t head = params.parts.quotient(group);
    const VectorPlace place{params.heads.quotient(head), 0, params.heads.remainder(head)};
    const int32_t column =
        8 * (params.parts.remainder(group) * across + (tile::lane() & (across - 1)));
    const int way = (tile::lane() & (lanes - 1)) >> params.log2_across;
    const SequenceSpan keys = locate_rows(problem.keys, problem.batch, place.entry);
    const int32_t queries = locate_rows(problem.queries, problem.batch, place.entry).length;
    const KeySample sample({problem.window, queries, keys.length}, kAtOnce << params.log2_ways);
    const int32_t rounds = sample.count() / kAtOnce >> params.log2_ways;
    const auto* first = problem.k.at<const uint16_t>(keys.entry, keys.start, place.head, column);

    float sums[8] = {};
    bool matters = true;
    OF_NO_UNROLL
    for (int32_t round = 0; round == 0 || ptx::any(matters && round < rounds); ++round) {
      tile::Words4 rows[kAtOnce] = {};
      OF_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        if (round >= rounds || column >= problem.head_dim) continue;
        const uint16_t* row = first + sample.key(((n << params.log2_ways) + way) * rounds + round) *
                                          problem.k.row_stride;
        rows[n] = OF_RARELY(!params.vectorised)
                      ? gather(row, problem.k.column_stride, problem.head_dim - column)
                      : *reinterpret_cast<const tile::Words4*>(row);
      }
      float squares = 0;
      OF_UNROLL
      for (int i = 0; i < 8 * kAtOnce; ++i) {
        const float value = tile::unpack_pair<kType>(rows[i / 8].word[i % 8 / 2], i % 2);
        sums[i % 8] += value;
        squares += value * value;
      }
      if (round == 0) matters = first_keys_matter(sums, squares, lanes);
    }

    OF_NO_UNROLL
    for (int distance = across; distance < lanes; distance *= 2) {
      OF_UNROLL
      for (float& sum : sums) sum += ptx::shuffle_xor(sum, distance);
    }
    const float share = ptx::reciprocal(static_cast<float>(sample.count()));
    tile::Words4 means;
    OF_UNROLL
    for (int i = 0; i < 8; i += 2) {
      const bool counts = matters && ptx::abs(sums[i]) + ptx::abs(sums[i + 1]) < kInfinity;
      means.word[i / 2] = counts ? tile::pack_pair<kType>(sums[i] * share, sums[i + 1] * share) : 0;
    }
    if (way != 0 || column >= problem.head_dim) return;
    *reinterpret_cast<tile::Words4*>(
        problem.grad.mean_keys.at<uint16_t>(place.entry, 0, place.head, column)) = means;
  }

 private:
  static constexpr int kAtOnce = MeanKeyParams::kKeysOfLane;

  // The products of different keys estimate the squared mean without bias.
  OF_DEVICE static bool first_keys_matter(const float (&sums)[8], float squares, int lanes) {
    float squared_sums = 0;
    OF_UNROLL
    for (const float sum : sums) squared_sums += sum * sum;
    squares = sum_lanes(squares, lanes);
    return offset_matters(
        (sum_lanes(squared_sums, lanes) - squares) * (1.0F / (kAtOnce * (kAtOnce - 1))),
        squares * (1.0F / kAtOnce));
  }

  OF_DEVICE static tile::Words4 gather(const uint16_t* row, int64_t stride, int32_t columns) {
    uint64_t halves[2] = {};
    OF_NO_UNROLL
    for (int i = 0; i < min_of(columns, 8); ++i) {
      const uint64_t bits = uint64_t{row[i * stride]} << i % 4 * 16;
      halves[0] |= i < 4 ? bits : 0;
      halves[1] |= i < 4 ? 0 : bits;
    }
    return {{static_cast<uint32_t>(halves[0]), static_cast<uint32_t>(halves[0] >> 32),
             static_cast<uint32_t>(halves[1]), static_cast<uint32_t>(halves[1] >> 32)}};
  }
};

}  // namespace oneflash::common
