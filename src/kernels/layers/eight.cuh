// Eight neighbouring elements of a type that is known only at run time. They move as vectors where
// they are all there and aligned, and otherwise one by one.
#pragma once

#include "kernels/tile/element.cuh"

namespace oneflash::layers {

using Values = float[8];

// Loading is apart from unpacking, so that several loads can be under way at once.
class Eight {
 public:
  // Those outside `present`, and all of an absent tensor, are 0.
  OF_DEVICE static Eight load(const Tensor& tensor, int64_t offset, Range present) {
    Eight eight;
    if (!tensor.present() || present.end <= 0) return eight;
    const bool wide = tensor.dtype == DType::kF32;
    const char* first = address(tensor, offset);
    if (is_vector(first, present)) {
      eight.halves_[0] = *reinterpret_cast<const tile::Words4*>(first);
      if (wide) eight.halves_[1] = reinterpret_cast<const tile::Words4*>(first)[1];
      return eight;
    }
    OF_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (!present.contains(i)) continue;
      if (wide) {
        eight.halves_[i / 4].word[i % 4] = reinterpret_cast<const uint32_t*>(first)[i];
      } else {
        eight.halves_[0].word[i / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(first)[i]}
                                        << i % 2 * 16;
      }
    }
    return eight;
  }

  OF_DEVICE void unpack(DType dtype, Values& values) const {
    if (dtype == DType::kBF16) return unpack_pairs<DType::kBF16>(values);
    if (dtype == DType::kF16) return unpack_pairs<DType::kF16>(values);
    OF_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = ptx::float_of(halves_[i / 4].word[i % 4]);
  }

  OF_DEVICE static void read(const Tensor& tensor, int64_t offset, Range present, Values& values) {
    load(tensor, offset, present).unpack(tensor.dtype, values);
  }

  OF_DEVICE static void write(const Tensor& tensor, int64_t offset, Range present,
                              const Values& values) {
    if (!tensor.present() || present.end <= 0) return;
    char* first = address(tensor, offset);
    if (tensor.dtype == DType::kF32) {
      if (is_vector(first, present)) {
        auto* fours = reinterpret_cast<tile::Floats4*>(first);
        fours[0] = {{values[0], values[1], values[2], values[3]}};
        fours[1] = {{values[4], values[5], values[6], values[7]}};
        return;
      }
      OF_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (present.contains(i)) reinterpret_cast<float*>(first)[i] = values[i];
      }
      return;
    }
    const tile::Words4 pairs = tensor.dtype == DType::kBF16 ? pack_pairs<DType::kBF16>(values)
                                                            : pack_pairs<DType::kF16>(values);
    if (is_vector(first, present)) {
      *reinterpret_cast<tile::Words4*>(first) = pairs;
      return;
    }
    OF_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (!present.contains(i)) continue;
      reinterpret_cast<uint16_t*>(first)[i] =
          static_cast<uint16_t>(pairs.word[i / 2] >> i % 2 * 16);
    }
  }

  // How many elements lie between the last aligned eight and the one at `offset`.
  OF_DEVICE static int32_t misalignment(const Tensor& tensor, int64_t offset) {
    const auto place = reinterpret_cast<uintptr_t>(address(tensor, offset));
    return static_cast<int32_t>(place >> (tensor.dtype == DType::kF32 ? 2 : 1) & 7);
  }

 private:
  OF_DEVICE static char* address(const Tensor& tensor, int64_t offset) {
    return static_cast<char*>(tensor.data) + offset * (tensor.dtype == DType::kF32 ? 4 : 2);
  }

  OF_DEVICE static bool is_vector(const char* first, Range present) {
    return (present.begin <= 0) & (present.end >= 8) &
           (reinterpret_cast<uintptr_t>(first) % 16 == 0);
  }

  template <DType kType>
  OF_DEVICE void unpack_pairs(Values& values) const {
    OF_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = tile::unpack_pair<kType>(halves_[0].word[i / 2], i % 2);
  }

  template <DType kType>
  OF_DEVICE static tile::Words4 pack_pairs(const Values& values) {
    tile::Words4 pairs{};
    OF_UNROLL
    for (int i = 0; i < 8; i += 2) {
      pairs.word[i / 2] = tile::pack_pair<kType>(values[i], values[i + 1]);
    }
    return pairs;
  }

  tile::Words4 halves_[2] = {};
};

// Which of the eight from `column` on are in a row of `columns`.
OF_DEVICE Range within_row(int32_t column, int32_t columns) { return {-column, columns - column}; }

}  // namespace oneflash::layers
