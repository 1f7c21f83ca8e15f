// A warp's two GEMMs on tensor cores, which take all 16 rows at once.
#pragma once

#include "kernels/decode/stream.cuh"
#include "kernels/ptx/matrix.cuh"
#include "kernels/ptx/mma.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
class MmaProducts {
 public:
  using L = Layout<kSpec>;
  using Stream = KeyStream<kSpec>;
  using Scores = float[kSpec.columns / 2];
  using Probs = uint32_t[kSpec.columns / 16][4];

  // Where a query's column must be stored to meet its key's. A lane reads four neighbouring bytes,
  // which the tensor cores take for columns 2q, 2q + 1, 2q + 8 and 2q + 9.
  OF_PORTABLE static constexpr int query_slot(int column) {
    return kFp8 ? column / 16 * 16 + column / 2 % 2 * 8 + column % 16 / 4 * 2 + column % 2 : column;
  }

  OF_DEVICE static uint16_t query_operand(float value) {
    return static_cast<uint16_t>(tile::pack_pair<kType>(value, 0.0F));
  }

  OF_DEVICE static void set_pair(Probs& probs, int i, float first, float second) {
    tile::pack_into_operand<kType>(probs, i, first, second);
  }

  // The queries are in shared memory. Rows that do not exist repeat the last.
  OF_DEVICE explicit MmaProducts(int rows) {
    const int row = min_of(tile::lane() % 16, rows - 1);
    const auto& queries = ptx::shared_memory<typename L::Shared>().queries;
    OF_UNROLL
    for (int step = 0; step < kQuerySteps; ++step) {
      const int column = step < kKeySteps ? Stream::slice() * L::kKeyColumns + 16 * step
                                          : kSpec.head_dim + Stream::slice() * L::kValueColumns +
                                                16 * (step - kKeySteps);
      ptx::load_matrices(queries_[step],
                         ptx::shared_address(&queries[row][column + tile::lane() / 16 * 8]));
    }
  }

  OF_DEVICE void gemm_qk(Scores& scores, int stage) const {
    OF_UNROLL
    for (int i = 0; i < kSpec.columns / 2; ++i) scores[i] = 0.0F;
    add_scores<L::kKeyColumns>(scores, queries_, Stream::keys(stage));
    if constexpr (kSpec.has(Feature::kQv)) {
      add_scores<L::kValueColumns>(scores, queries_ + kKeySteps, Stream::values(stage));
    }
  }

  OF_DEVICE void scale_rows(const float (&factor)[2]) { tile::scale_rows(sums_, factor); }

  OF_DEVICE void gemm_pv(const Probs& probs, int stage) {
    using Tile = typename L::template Tile<L::kValueColumns>;
    const uint32_t lane_address =
        Stream::values(stage) + Tile::offset(tile::lane() % 16, tile::lane() / 16 * 16);
    OF_UNROLL
    for (int step = 0; step < kSpec.columns / 16; ++step) {
      OF_UNROLL
      for (int piece = 0; piece < L::kValueColumns * L::kElementBytes / 32; ++piece) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, Tile::moved(lane_address, step, piece));
        OF_UNROLL
        for (int half = 0; half < 2; ++half) {
          if constexpr (kFp8) {
            const uint32_t low = ptx::permute_bytes(b[2 * half], 0, 0x3120);
            const uint32_t high = ptx::permute_bytes(b[2 * half + 1], 0, 0x3120);
            float* sum = sums_ + 16 * piece + 8 * half;
            ptx::mma<kType>(sum, probs[step], widen(low, 0), widen(high, 0));
            ptx::mma<kType>(sum + 4, probs[step], widen(low, 1), widen(high, 1));
          } else {
            ptx::mma<kType>(sums_ + 8 * piece + 4 * half, probs[step], b[2 * half],
                            b[2 * half + 1]);
          }
        }
      }
    }
  }

  // These two are for rows 0 to 7, or 8 to 15.
  OF_DEVICE static int first_row_held(int half) { return tile::lane_row() + 8 * half; }

  template <typename Result>
  OF_DEVICE void store_sums(Result& result, int half) const {
    OF_UNROLL
    for (int n = 0; n < L::kValueColumns / 4; ++n) {
      const int i = n / 2 * 4 + 2 * half + n % 2;
      result.sums[first_row_held(half)][Stream::slice() * L::kValueColumns + sum_column(i)] =
          sums_[i];
    }
  }

 private:
  static constexpr bool kFp8 = kSpec.dtype == DType::kE4M3;
  static constexpr DType kType = L::kProductType;
  static constexpr int kKeySteps = L::kKeyColumns / 16;
  static constexpr int kQuerySteps =
      kKeySteps + (kSpec.has(Feature::kQv) ? L::kValueColumns / 16 : 0);

  // The column of value i of the sums. Bytes are transposed in pairs, which parts even from odd.
  OF_DEVICE static int sum_column(int i) {
    if (kFp8) return i / 8 * 16 + 2 * (tile::lane_column() + i % 2) + i / 4 % 2;
    return tile::lane_column() + tile::column_of(i);
  }

  OF_DEVICE static uint32_t widen(uint32_t word, int half) {
    return ptx::widen_e4m3(static_cast<uint16_t>(word >> 16 * half));
  }

  template <int kColumns>
  OF_DEVICE static void add_scores(Scores& scores, const uint32_t (*queries)[4], uint32_t address) {
    using Tile = typename L::template Tile<kColumns>;
    constexpr int kBytes = kColumns * L::kElementBytes;
    const int lane = tile::lane();
    const uint32_t lane_address =
        address + Tile::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16);
    OF_UNROLL
    for (int piece = 0; piece < kBytes / 32; ++piece) {
      OF_UNROLL
      for (int step = 0; step < kSpec.columns / 16; ++step) {
        uint32_t b[4];
        ptx::load_matrices(b, Tile::moved(lane_address, step, piece));
        OF_UNROLL
        for (int half = 0; half < 2; ++half) {
          float* score = scores + 8 * step + 4 * half;
          if constexpr (kFp8) {
            OF_UNROLL
            for (int n = 0; n < 2; ++n) {
              ptx::mma<kType>(score, queries[2 * piece + n], widen(b[2 * half + n], 0),
                              widen(b[2 * half + n], 1));
            }
          } else {
            ptx::mma<kType>(score, queries[piece], b[2 * half], b[2 * half + 1]);
          }
        }
      }
    }
  }

  uint32_t queries_[kQuerySteps][4];
  float sums_[L::kValueColumns / 2] = {};
};

}  // namespace oneflash::decode
