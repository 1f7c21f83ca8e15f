// Hides scores in a fragment. Every kind of mask becomes one bit for each score.
#pragma once

#include "core/visibility.h"
#include "kernels/tile/fragment.cuh"

namespace oneflash::attention {

// Where a lane's fragment of scores lies in its sequence. Rows are queries, unless `kRowsAreKeys`.
template <bool kRowsAreKeys>
struct ScorePlace {
  int32_t batch;
  int32_t head;    // the query head
  int32_t row;     // the lane's first; the warp's is a multiple of 16
  int32_t column;  // the block's first, a multiple of 16
  Band band;
  // From the lane's first row to its second. They differ where a GQA group's heads are packed.
  int32_t row_step = 8;
  int32_t head_step = 0;

  OF_DEVICE int32_t row_at(int i) const { return row + row_step * tile::half_of(i); }
  OF_DEVICE int32_t head_at(int i) const { return head + head_step * tile::half_of(i); }
  OF_DEVICE int32_t column_at(int i) const {
    return column + tile::lane_column() + tile::column_of(i);
  }
  OF_DEVICE int32_t query(int i) const { return kRowsAreKeys ? column_at(i) : row_at(i); }
  OF_DEVICE int32_t key(int i) const { return kRowsAreKeys ? row_at(i) : column_at(i); }
};

// Calls `visit(i, pointer)` for each value of the fragment that has an element in `matrix`.
template <typename Element, int kSize, bool kRowsAreKeys, typename Visit>
OF_DEVICE void for_each_element(const Tensor& matrix, const ScorePlace<kRowsAreKeys>& place,
                                Visit visit) {
  const int32_t rows = kRowsAreKeys ? place.band.keys : place.band.queries;
  const int32_t columns = kRowsAreKeys ? place.band.queries : place.band.keys;
  const int64_t stride = kRowsAreKeys ? matrix.row_stride : matrix.column_stride;
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int first = 2 * half;
    Element* pointer =
        matrix.at<Element>(place.batch, place.query(first), place.head_at(first), place.key(first));
    const int32_t room = place.row_at(first) < rows ? columns - place.column_at(0) : 0;
    OF_UNROLL
    for (int i = first; i < kSize; i += 4) {
      if (tile::column_of(i) < room) visit(i, pointer);
      if (tile::column_of(i + 1) < room) visit(i + 1, pointer + stride);
      pointer += 8 * stride;
    }
  }
}

// Calls `visit(i, pointer)` for values i and i + 1 together, if every such pair of the block is an
// aligned one in `matrix`. Otherwise returns false.
template <typename Element, int kSize, typename Visit>
OF_DEVICE bool for_each_pair(const Tensor& matrix, const ScorePlace<false>& place, Visit visit) {
  const auto first =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(matrix.data) / sizeof(Element));
  if (matrix.column_stride != 1 || place.column + 2 * kSize > place.band.keys ||
      ((first | matrix.batch_stride | matrix.head_stride | matrix.row_stride) & 1) != 0) {
    return false;
  }
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (place.query(2 * half) >= place.band.queries) continue;
    Element* row =
        matrix.at<Element>(place.batch, place.query(2 * half), place.head) + place.key(0);
    OF_UNROLL
    for (int i = 2 * half; i < kSize; i += 4) visit(i, row + tile::column_of(i));
  }
  return true;
}

// One bit for each value of a fragment: in each half, in the order of their columns.
template <int kSize>
struct FragmentBits {
  static constexpr int kWords = ceil_div(kSize / 2, 32);

  uint32_t word[2][kWords];

  OF_DEVICE static constexpr int bit_of(int i) { return i / 4 * 2 + i % 2; }
  OF_DEVICE bool test(int i) const {
    return (word[tile::half_of(i)][bit_of(i) / 32] & 1U << bit_of(i) % 32) != 0;
  }
  OF_DEVICE void set_if(int i, bool value) {
    if (value) word[tile::half_of(i)][bit_of(i) / 32] |= 1U << bit_of(i) % 32;
  }
  OF_DEVICE void intersect(const FragmentBits& other) {
    OF_UNROLL
    for (int w = 0; w < 2 * kWords; ++w) word[w % 2][w / 2] &= other.word[w % 2][w / 2];
  }

  // Overwrites the values whose bits are clear.
  template <int kBegin = 0, int kEnd = kSize>
  OF_DEVICE void fill_others(float (&fragment)[kSize], float filler) const {
    OF_UNROLL
    for (int i = kBegin; i < kEnd; ++i) fragment[i] = test(i) ? fragment[i] : filler;
  }
};

// The columns that each of a lane's two rows sees by position.
struct RowReach {
  Range columns[2];

  // A row outside the sequence takes the nearest row's reach: its results are dropped anyway.
  template <bool kRowsAreKeys>
  OF_DEVICE static RowReach of(const Band& band, int32_t row, int32_t row_step = 8) {
    const int32_t last = (kRowsAreKeys ? band.keys : band.queries) - 1;
    return {{band.columns_of<kRowsAreKeys>(clamp_to(row, 0, last)),
             band.columns_of<kRowsAreKeys>(clamp_to(row + row_step, 0, last))}};
  }

  // Makes rows from `end` see nothing, for results that are summed over rows.
  OF_DEVICE void exclude_rows_from(int32_t end, int32_t row) {
    if (row + 8 >= end) columns[1] = {INT32_MAX, INT32_MAX};
    if (row >= end) columns[0] = columns[1];
  }

  // Whether the lane must hide part of the block. Bounds only grow with the row.
  OF_DEVICE bool cuts_lane(int32_t column, int32_t width) const {
    return columns[1].begin > column || columns[0].end < column + width;
  }
  OF_DEVICE bool cuts(int32_t column, int32_t width) const {
    return ptx::any(cuts_lane(column, width));
  }

  // Whether the whole warp sees none of it.
  OF_DEVICE bool misses(int32_t column, int32_t width) const {
    return !ptx::any(columns[1].end > column && columns[0].begin < column + width);
  }

  template <int kSize>
  OF_DEVICE FragmentBits<kSize> bits(int32_t column) const {
    // The lane's bits for the columns before `bound`.
    const auto before = [&](int32_t bound, int word) {
      const int32_t ahead = clamp_to(bound - column - tile::lane_column() - 128 * word, 0, 128);
      return static_cast<uint32_t>((uint64_t{1} << (ahead / 8 * 2 + min_of(ahead % 8, 2))) - 1);
    };
    FragmentBits<kSize> visible;
    OF_UNROLL
    for (int w = 0; w < 2 * FragmentBits<kSize>::kWords; ++w) {
      const Range& range = columns[w % 2];
      visible.word[w % 2][w / 2] = before(range.end, w / 2) & ~before(range.begin, w / 2);
    }
    return visible;
  }
};

// Each byte holds a row of an 8 x 8 matrix of bits, whose number is the lane's `row`. Transposes
// all four.
OF_DEVICE uint32_t transpose_bits(uint32_t word, int row) {
  OF_UNROLL
  for (int step = 1; step < 8; step *= 2) {
    const uint32_t low = step == 1 ? 0x55555555U : step == 2 ? 0x33333333U : 0x0F0F0F0FU;
    const uint32_t other = ptx::shuffle_xor(word, 4 * step);
    word = (row & step) != 0 ? (word & ~low) | (other >> step & low)
                             : (word & low) | (other << step & ~low);
  }
  return word;
}

// The bits of a block that lies in one tile of the call's mask, whose entry is `state`.
template <int kSize, bool kRowsAreKeys>
OF_DEVICE FragmentBits<kSize> tile_mask_bits(const TileMask& mask, int32_t state,
                                             const ScorePlace<kRowsAreKeys>& place) {
  static_assert(kMaskTile % (2 * kSize) == 0 && kSize % 16 == 0);
  FragmentBits<kSize> visible{};
  if (state < TileMask::kFirstPartial) {
    visible.word[0][0] = visible.word[1][0] = state == TileMask::kVisible ? ~0U : 0U;
  } else if constexpr (kRowsAreKeys) {
    // The warp's 16 keys are two bytes of a query's row. Of each 32 queries, the lane reads the one
    // whose bit the lanes with its columns will find at place `row` of a byte.
    const int row = ptx::fresh_lane() / 4;
    const int32_t query = place.query(0) + row / 2 * 8 + row % 2;
    const auto* keys = reinterpret_cast<const uint16_t*>(tile_bits(mask, state, query)) +
                       place.row % kMaskTile / 16;
    const auto read = [&](int n) -> uint32_t {
      return 16 * n < kSize ? keys[2 * kMaskTile * n] : 0;
    };
    const uint32_t first = transpose_bits(read(0) | read(1) << 16, row);
    const uint32_t second = kSize > 32 ? transpose_bits(read(2) | read(3) << 16, row) : 0;
    visible.word[0][0] = ptx::permute_bytes(first, second, 0x6420);
    visible.word[1][0] = ptx::permute_bytes(first, second, 0x7531);
  } else {
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t* words =
          tile_bits(mask, state, place.row + 8 * half) + place.column % kMaskTile / 32;
      OF_UNROLL
      for (int w = 0; w < kSize / 16; ++w) {
        // The product gathers the lane's two bits of each byte into the top byte.
        const uint32_t spread = words[w] >> tile::lane_column() & 0x03030303U;
        visible.word[half][0] |= spread * 0x01041040U >> 24 << 8 * w;
      }
    }
  }
  return visible;
}

// Sets what the block's rows do not see to minus infinity. `state` counts only with `kTileMask`.
// With `kTailFrom`, the columns before that are spared where the warp sees them all.
template <bool kTileMask, int kTailFrom = 0, int kSize, bool kRowsAreKeys>
OF_DEVICE void hide_unseen(float (&scores)[kSize], const RowReach& reach, const TileMask& mask,
                           int32_t state, const ScorePlace<kRowsAreKeys>& place) {
  const bool masked = kTileMask && state != TileMask::kVisible;
  if (!reach.cuts(place.column, 2 * kSize) && !masked) return;
  FragmentBits<kSize> visible = reach.bits<kSize>(place.column);
  if constexpr (kTileMask) visible.intersect(tile_mask_bits<kSize>(mask, state, place));
  if (kTailFrom != 0 && (masked || reach.cuts(place.column, kTailFrom))) {
    visible.template fill_others<0, kTailFrom / 2>(scores, -kInfinity);
  }
  visible.template fill_others<kTailFrom / 2>(scores, -kInfinity);
}

}  // namespace oneflash::attention
