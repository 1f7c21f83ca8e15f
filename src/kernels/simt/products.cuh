// Products by float32 FMA. Scores lie in the lanes as a tensor core would leave them, so that the
// masks, the options and the softmax are those of the other back ends.
#pragma once

#include "kernels/blockwise/results.cuh"

namespace oneflash::simt {

struct Products : blockwise::SynchronousProducts {
  template <int kSize>
  using Probs = blockwise::FloatProbs<kSize>;

  // scores += the warp's rows of `rows`, from `first_row`, times the transpose of `columns`.
  template <typename Rows, typename Columns, int kFragments, int kSize>
  OF_DEVICE static void add_scores(float (&scores)[kFragments][kSize], const unsigned char* rows,
                                   int first_row, const unsigned char* columns) {
    static_assert(Rows::kPanels == 1);
    OF_NO_UNROLL
    for (int byte = 0; byte < tile::kPanelWidth; byte += 16) {
      const unsigned char* own_rows =
          rows + Rows::offset(tile::lane_row(), byte) + first_row * kRowBytes;
      tile::Floats4 left[2 * kFragments];
      OF_UNROLL
      for (int row = 0; row < 2 * kFragments; ++row) {
        left[row] = read(own_rows + 8 * row * kRowBytes);
      }
      OF_UNROLL
      for (int column = 0; column < kSize / 2; ++column) {
        const tile::Floats4 right =
            read(columns + Columns::offset(tile::lane_column() + column % 2, byte) +
                 column / 2 * 8 * kRowBytes);
        add_dot_products(scores, column, left, right);
      }
    }
  }

  // sums, from `first_column`, += weights times `values`. Of each 16 columns of a sum, a lane holds
  // the four from 4 * (lane % 4), so that it reads them at once.
  template <typename Values, int kFragments, int kSumSize, int kSize>
  OF_DEVICE static void add_sum(float (&sums)[kFragments][kSumSize], int first_column,
                                const Probs<kSize> (&probs)[kFragments],
                                const unsigned char* values) {
    const int quad_lane = ptx::thread_index() % 4;
    OF_NO_UNROLL
    for (int owner = 0; owner < 4; ++owner) {
      OF_UNROLL
      for (int key = 0; key < kSize / 2; ++key) {
        float weight[2 * kFragments];
        OF_UNROLL
        for (int row = 0; row < 2 * kFragments; ++row) {
          weight[row] = ptx::shuffle(probs[row / 2].value[tile::index_of(row % 2, key)],
                                     tile::lane() - quad_lane + owner);
        }
        OF_UNROLL
        for (int piece = 0; piece < 2 * Values::kPanels; ++piece) {
          const tile::Floats4 four =
              read(values + Values::offset(2 * owner + key % 2, piece % 2 * 64 + 16 * quad_lane) +
                   piece / 2 * Values::kPanelBytes + key / 2 * 8 * kRowBytes);
          add_outer_product(sums, first_column / 4 + 4 * piece, weight, four);
        }
      }
    }
  }

  // The column of value `n` of a half of a sum.
  OF_DEVICE static int column_of_sum(int n) { return 2 * tile::lane_column() + n / 4 * 16 + n % 4; }

  // Writes one half of `sums`, times `factor`, to the first `columns` from `offset`.
  template <int kSize>
  OF_DEVICE static void store_row(const Tensor& tensor, int64_t offset, int columns,
                                  const float (&sums)[kSize], int half, float factor) {
    // The type is settled once, outside the unrolled stores.
    const auto store_as = [&]<typename Element>(auto convert) {
      const int first = 2 * tile::lane_column();
      Element* row = static_cast<Element*>(tensor.data) + offset + first * tensor.column_stride;
      OF_UNROLL
      for (int n = 0; n < kSize / 2; ++n) {
        const int column = n / 4 * 16 + n % 4;
        if (column < columns - first) {
          row[column * tensor.column_stride] = convert(sums[tile::index_of(half, n)] * factor);
        }
      }
    };
    if (tensor.dtype == DType::kF32) {
      store_as.template operator()<float>([](float value) { return value; });
    } else {
      const bool half_precision = tensor.dtype == DType::kF16;
      store_as.template operator()<uint16_t>([&](float value) {
        return static_cast<uint16_t>(half_precision ? ptx::pack_f16(value, 0.0F)
                                                    : ptx::pack_bf16(value, 0.0F));
      });
    }
  }

 private:
  static constexpr int kRowBytes = tile::kPanelWidth;

  template <int kFragments, int kSize>
  OF_REGISTERS_ONLY static void add_dot_products(float (&scores)[kFragments][kSize], int column,
                                                 const tile::Floats4* left,
                                                 const tile::Floats4& right) {
    OF_UNROLL
    for (int k = 0; k < 4; ++k) {
      OF_UNROLL
      for (int row = 0; row < 2 * kFragments; ++row) {
        scores[row / 2][tile::index_of(row % 2, column)] += left[row].value[k] * right.value[k];
      }
    }
  }

  template <int kFragments, int kSize>
  OF_REGISTERS_ONLY static void add_outer_product(float (&sums)[kFragments][kSize], int column,
                                                  const float* weight, const tile::Floats4& four) {
    OF_UNROLL
    for (int row = 0; row < 2 * kFragments; ++row) {
      OF_UNROLL
      for (int n = 0; n < 4; ++n) {
        sums[row / 2][tile::index_of(row % 2, column) + n / 2 * 4 + n % 2] +=
            weight[row] * four.value[n];
      }
    }
  }

  OF_DEVICE static tile::Floats4 read(const unsigned char* at) {
    return *reinterpret_cast<const tile::Floats4*>(at);
  }
};

}  // namespace oneflash::simt
