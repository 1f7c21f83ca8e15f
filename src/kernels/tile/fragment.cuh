// A warp's 16 rows of a tensor-core accumulator, the same for mma.sync and wgmma.
//
// A fragment is an array of floats. Lane l holds rows l / 4 and l / 4 + 8 (its "halves"), and of
// each 8 columns the two from 2 * (l % 4). So the four lanes of a quad share a row.
#pragma once

#include "kernels/ptx/copy.cuh"
#include "kernels/tile/element.cuh"

namespace oneflash::tile {

OF_DEVICE int lane() { return ptx::thread_index() % 32; }
OF_DEVICE int lane_row() { return lane() / 4; }
OF_DEVICE int lane_column() { return ptx::thread_index() % 4 * 2; }

// Where value i lies, from the lane's first row and column.
OF_PORTABLE constexpr int half_of(int i) { return i / 2 % 2; }
OF_PORTABLE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
// The other way: which value is a half's number `n`.
OF_PORTABLE constexpr int index_of(int half, int n) { return n / 2 * 4 + 2 * half + n % 2; }

// The column of a half's value number `n`.
OF_DEVICE int column_in_row(int n) { return lane_column() + n / 2 * 8 + n % 2; }

OF_DEVICE float quad_max(float value) {
  value = ptx::max(value, ptx::shuffle_xor(value, 1));
  return ptx::max(value, ptx::shuffle_xor(value, 2));
}

OF_DEVICE float quad_sum(float value) {
  value += ptx::shuffle_xor(value, 1);
  return value + ptx::shuffle_xor(value, 2);
}

template <int kSize>
OF_DEVICE void scale_rows(float (&fragment)[kSize], const float (&factor)[2]) {
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) fragment[i] *= factor[half_of(i)];
}

// Rounds values i and i + 1 of a fragment into the A operand of a next product, which has four
// registers for each 16 columns. FP8 has them for each 32, and takes each 16 in the lanes' order.
template <DType kType, int kSteps>
OF_DEVICE void pack_into_operand(uint32_t (&operand)[kSteps][4], int i, float first, float second) {
  if constexpr (kType == DType::kE4M3) {
    uint32_t& word = operand[i / 16][i / 8 % 2 * 2 + half_of(i)];
    const uint32_t pair = ptx::pack_e4m3(first, second);
    word = i % 8 < 4 ? pair : word | pair << 16;
  } else {
    operand[i / 8][i / 2 % 4] = pack_pair<kType>(first, second);
  }
}

template <int kSteps>
OF_DEVICE void zero_in_operand(uint32_t (&operand)[kSteps][4], int i) {
  operand[i / 8][i / 2 % 4] &= i % 2 == 0 ? 0xFFFF0000U : 0x0000FFFFU;
}

// Lanes `distance` apart swap so that the lower one holds both `low`s and the upper both `high`s.
OF_DEVICE void transpose_pair(uint32_t& low, uint32_t& high, int distance) {
  const bool upper = (ptx::thread_index() & distance) != 0;
  const uint32_t received = ptx::shuffle_xor(upper ? low : high, distance);
  low = upper ? received : low;
  high = upper ? high : received;
}

// Writes one half of a fragment, times `factor`, to the first `columns` (a multiple of 8) of `row`.
// The lanes of a quad trade values first, so that each stores whole sectors.
template <DType kType, bool kOnce = false, int kSize>
OF_DEVICE void store_row(uint16_t* row, bool row_exists, int columns,
                         const float (&fragment)[kSize], int half, float factor) {
  const auto pair = [&](int group) {
    const int i = 4 * group + 2 * half;
    return pack_pair<kType>(fragment[i] * factor, fragment[i + 1] * factor);
  };
  constexpr int kGroups = kSize / 4;
  constexpr int kWideGroups = kGroups / 4 * 4;
  const int quad_lane = ptx::thread_index() % 4;
  const int limit = row_exists ? columns : 0;
  OF_UNROLL
  for (int group = 0; group < kWideGroups; group += 4) {
    Words4 words{{pair(group), pair(group + 1), pair(group + 2), pair(group + 3)}};
    transpose_pair(words.word[0], words.word[1], 1);
    transpose_pair(words.word[2], words.word[3], 1);
    transpose_pair(words.word[0], words.word[2], 2);
    transpose_pair(words.word[1], words.word[3], 2);
    const int column = 8 * (group + quad_lane);
    if (column >= limit) continue;
    if constexpr (kOnce) {
      ptx::store_once(row + column, words.word);
    } else {
      *reinterpret_cast<Words4*>(row + column) = words;
    }
  }
  OF_UNROLL
  for (int group = kWideGroups; group < kGroups; group += 2) {
    Words2 words{{pair(group), pair(group + 1)}};
    transpose_pair(words.word[0], words.word[1], 1);
    const int column = 8 * group + quad_lane % 2 * 8 + quad_lane / 2 * 4;
    if (column < limit) *reinterpret_cast<Words2*>(row + column) = words;
  }
}

// The same as float32, to a row of whole 16s. Each 16 are left in the order of the lanes: 0 1 8 9,
// 2 3 10 11 and so on. With `kAdds`, from sm_90, they are added to what is there.
template <bool kAdds = false, int kSize>
OF_DEVICE void store_row_unrounded(void* row, bool row_exists, int columns,
                                   const float (&fragment)[kSize], int half, float factor) {
  const int limit = row_exists ? columns : 0;
  OF_UNROLL
  for (int i = 2 * half; i < kSize; i += 8) {
    const Floats4 four{{fragment[i] * factor, fragment[i + 1] * factor, fragment[i + 4] * factor,
                        fragment[i + 5] * factor}};
    if (column_of(i) < limit) {
      Floats4& target = static_cast<Floats4*>(row)[i / 8 * 4 + ptx::thread_index() % 4];
      if constexpr (kAdds) {
        ptx::add_four_to_global(target.value, four.value[0], four.value[1], four.value[2],
                                four.value[3]);
      } else {
        target = four;
      }
    }
  }
}

}  // namespace oneflash::tile
