// A warp's two GEMMs by float32 FMA. Rows go in bands of four, so that the work follows the rows in
// use. Scores lie in the lanes as a tensor core would leave them, for the masks and the softmax.
//
//   QK   a lane multiplies the keys of its own scores by an eighth of the band's query columns.
//        The eight lanes with those keys then add up, and each keeps its own row.
//   PV   a lane holds a few columns of every row of O, and fetches each weight by a shuffle.
#pragma once

#include "kernels/decode/stream.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
class FmaProducts {
 public:
  using L = Layout<kSpec>;
  using Stream = KeyStream<kSpec>;
  using Scores = float[kSpec.columns / 2];
  using Probs = Scores;

  OF_PORTABLE static constexpr int query_slot(int column) { return column; }
  OF_DEVICE static float query_operand(float value) { return value; }

  OF_DEVICE static void set_pair(Probs& probs, int i, float first, float second) {
    probs[i] = first;
    probs[i + 1] = second;
  }

  OF_DEVICE explicit FmaProducts(int rows) : rows_(rows) {}

  // A band's rows that do not exist repeat the last. Whole bands that do not exist score 0.
  OF_DEVICE void gemm_qk(Scores& scores, int stage) const {
    OF_UNROLL
    for (int i = 0; i < kSpec.columns / 2; ++i) scores[i] = 0.0F;
    OF_NO_UNROLL
    for (int first_row = 0; first_row < rows_; first_row += kBandRows) {
      float parts[kBandRows][kLaneKeys] = {};
      OF_UNROLL
      for (int column = 0; column < L::kKeyColumns; column += 8 * kPieceColumns) {
        add_piece(parts, first_row, column + tile::lane_row() * kPieceColumns, stage);
      }
      OF_UNROLL
      for (int key = 0; key < kLaneKeys; ++key) {
        float score = add_and_part(add_and_part(parts[0][key], parts[1][key], 4),
                                   add_and_part(parts[2][key], parts[3][key], 4), 8);
        score += ptx::shuffle_xor(score, 16);
        OF_UNROLL
        for (int half = 0; half < 2; ++half) {
          float& own = scores[tile::index_of(half, key)];
          own = tile::lane_row() / kBandRows * kBandRows + 8 * half == first_row ? score : own;
        }
      }
    }
  }

  OF_DEVICE void scale_rows(const float (&factor)[2]) {
    OF_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float own = ptx::shuffle(factor[row / 8], 4 * (row % 8));
      OF_UNROLL
      for (int column = 0; column < kLaneColumns; ++column) sums_[row][column] *= own;
    }
  }

  OF_DEVICE void gemm_pv(const Probs& probs, int stage) {
    OF_UNROLL
    for (int first_row = 0; first_row < kRows; first_row += kBandRows) {
      if (first_row >= rows_) break;
      OF_NO_UNROLL
      for (int owner = 0; owner < 4; ++owner) {
        OF_UNROLL
        for (int key = 0; key < kLaneKeys; ++key) add_value(probs, first_row, owner, key, stage);
      }
    }
  }

  OF_DEVICE static int first_row_held(int half) { return 8 * half; }

  template <typename Result>
  OF_DEVICE void store_sums(Result& result, int half) const {
    const int column = Stream::slice() * L::kValueColumns + tile::lane() * kLaneColumns;
    OF_UNROLL
    for (int row = 8 * half; row < 8 * half + 8; ++row) {
      OF_UNROLL
      for (int n = 0; n < kLaneColumns; ++n) result.sums[row][column + n] = sums_[row][n];
    }
  }

 private:
  static constexpr int kLaneKeys = kSpec.columns / 4;
  static constexpr int kPieceColumns = min_of(8, 16 / L::kElementBytes);
  static constexpr int kLaneColumns = L::kValueColumns / 32;
  static_assert(!kSpec.has(Feature::kQv));

  // Of two lanes `distance` apart, the lower gets the sum of their `low`s, the upper of their
  // `high`s.
  OF_DEVICE static float add_and_part(float low, float high, int distance) {
    const bool upper = (ptx::thread_index() & distance) != 0;
    return (upper ? high : low) + ptx::shuffle_xor(upper ? low : high, distance);
  }

  // Neighbouring elements of a key or value, by one load.
  template <int kCount, typename Tile>
  OF_DEVICE static void read(float (&values)[kCount], const Tile& tile, int key, int column) {
    constexpr int kBytes = kCount * L::kElementBytes;
    using Word = std::conditional_t<kBytes == 2, uint16_t, uint32_t>;
    struct alignas(kBytes) Piece {
      Word word[ceil_div(kBytes, 4)];
    };
    const Piece piece =
        *reinterpret_cast<const Piece*>(tile.bytes + Tile::offset(key, column * L::kElementBytes));
    OF_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const uint32_t word = piece.word[n * L::kElementBytes / 4];
      if constexpr (kSpec.dtype == DType::kF32) {
        values[n] = ptx::float_of(word);
      } else if constexpr (kSpec.dtype == DType::kE4M3) {
        const uint32_t pair = ptx::widen_e4m3(static_cast<uint16_t>(word >> n / 2 % 2 * 16));
        values[n] = tile::unpack_pair<DType::kF16>(pair, n % 2);
      } else {
        values[n] = tile::unpack_pair<kSpec.dtype>(word, n % 2);
      }
    }
  }

  OF_DEVICE void add_piece(float (&parts)[kBandRows][kLaneKeys], int first_row, int column,
                           int stage) const {
    const auto& all_queries = ptx::shared_memory<typename L::Shared>().queries;
    tile::Floats4 queries[kBandRows][kPieceColumns / 4];
    OF_UNROLL
    for (int n = 0; n < kPieceColumns; ++n) {
      const float* row = all_queries[min_of(first_row + n % kBandRows, rows_ - 1)];
      queries[n % kBandRows][n / kBandRows] = reinterpret_cast<const tile::Floats4*>(
          row + Stream::slice() * L::kKeyColumns + column)[n / kBandRows];
    }
    OF_UNROLL
    for (int key = 0; key < kLaneKeys; ++key) {
      float piece[kPieceColumns];
      read(piece, Stream::stage_at(stage).keys,
           tile::lane_column() + tile::column_of(tile::index_of(0, key)), column);
      OF_UNROLL
      for (int n = 0; n < kPieceColumns; ++n) {
        OF_UNROLL
        for (int row = 0; row < kBandRows; ++row) {
          parts[row][key] += queries[row][n / 4].value[n % 4] * piece[n];
        }
      }
    }
  }

  // For key number `key` of those whose weights lane `owner` of each quad holds.
  OF_DEVICE void add_value(const Probs& probs, int first_row, int owner, int key, int stage) {
    float piece[kLaneColumns];
    read(piece, Stream::stage_at(stage).values, 2 * owner + tile::column_of(tile::index_of(0, key)),
         tile::lane() * kLaneColumns);
    OF_UNROLL
    for (int row = first_row; row < first_row + kBandRows; ++row) {
      const float weight = ptx::shuffle(probs[tile::index_of(row / 8, key)], 4 * (row % 8) + owner);
      OF_UNROLL
      for (int n = 0; n < kLaneColumns; ++n) sums_[row][n] += weight * piece[n];
    }
  }

  int rows_;
  float sums_[kRows][kLaneColumns] = {};
};

}  // namespace oneflash::decode
