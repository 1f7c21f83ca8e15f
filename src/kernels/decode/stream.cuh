// A warp's own ring of keys and values, and its products with them. No other warp reads the ring,
// so the steady state has no barrier.
#pragma once

#include "kernels/decode/rows.cuh"
#include "kernels/decode/split_kv.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/matrix.cuh"
#include "kernels/ptx/mma.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
class KeyStream {
 public:
  using L = Layout<kSpec>;
  static constexpr bool kFp8 = kSpec.dtype == DType::kE4M3;
  // An 8-bit cache is widened to float16, whatever the queries' type.
  static constexpr DType kProductType = kFp8 ? DType::kF16 : kSpec.dtype;
  static constexpr int kKeySteps = L::kKeyColumns / 16;
  static constexpr int kQuerySteps =
      kKeySteps + (kSpec.has(Feature::kQv) ? L::kValueColumns / 16 : 0);

  using Queries = uint32_t[kQuerySteps][4];
  using Scores = float[kSpec.columns / 2];
  using Probs = uint32_t[kSpec.columns / 16][4];
  using Sums = float[L::kValueColumns / 2];

  // Where a query's column must be stored to meet its key's. A lane reads four neighbouring bytes,
  // which the tensor cores take for columns 2q, 2q + 1, 2q + 8 and 2q + 9.
  OF_PORTABLE static constexpr int query_slot(int column) {
    return kFp8 ? column / 16 * 16 + column / 2 % 2 * 8 + column % 16 / 4 * 2 + column % 2 : column;
  }

  // The column of value i of the sums. Bytes are transposed in pairs, which parts even from odd.
  OF_DEVICE static int sum_column(int i) {
    if (kFp8) return i / 8 * 16 + 2 * (tile::lane_column() + i % 2) + i / 4 % 2;
    return tile::lane_column() + tile::column_of(i);
  }

  OF_DEVICE KeyStream(const Problem& problem, const Segment& segment, const PackGqaRows& rows)
      : problem_(problem),
        segment_(segment),
        rows_(rows),
        whole_rows_(!problem.cache.paged() && !is_masked() && problem.head_dim == kSpec.head_dim &&
                    problem.value_dim == kSpec.value_dim) {}

  OF_DEVICE static int warp() { return ptx::thread_index() / 32; }
  OF_DEVICE static int slice() { return warp() % L::kSlices; }
  OF_DEVICE static int32_t first_key(int32_t block) {
    return block * L::kBlockKeys + warp() / L::kSlices * kSpec.columns;
  }

  // Whether some page that was asked for does not exist.
  OF_DEVICE bool is_spoiled() const { return ptx::any(spoiled_); }

  // Fills the ring. `before()` runs once the addresses have been worked out.
  template <typename Before>
  OF_DEVICE void start(Before before) {
    OF_NO_UNROLL
    for (int stage = 0; stage < kSpec.stages; ++stage) {
      if (stage == 0) {
        before();
        if (looks_ahead()) next_slot_ = locate(segment_.blocks.begin);
      }
      fetch(segment_.blocks.begin + stage, stage);
    }
  }

  // Starts to load a block, each in turn. Keys that no query sees become zeros.
  OF_DEVICE void fetch(int32_t block, int stage) {
    const int32_t key = first_key(block);
    if (block >= segment_.blocks.end) {
      // The empty group keeps the count of pending ones the same.
    } else if (whole_rows_ && segment_.keys.begin <= key &&
               key + kSpec.columns <= segment_.keys.end) {
      copy_adjacent_rows<L::kKeyColumns>(keys(stage), problem_.k, key);
      copy_adjacent_rows<L::kValueColumns>(values(stage), problem_.v, key);
    } else {
      const KeySlot slot = looks_ahead() ? next_slot_ : locate(block);
      const uint32_t present = ptx::ballot(slot.valid);
      copy_rows<L::kKeyColumns>(keys(stage), problem_.k, problem_.head_dim, slot, present);
      copy_rows<L::kValueColumns>(values(stage), problem_.v, problem_.value_dim, slot, present);
      if (looks_ahead()) next_slot_ = locate(block + 1);
    }
    ptx::copy_commit();
  }

  OF_DEVICE static void gemm_qk(Scores& scores, const Queries& queries, int stage) {
    OF_UNROLL
    for (int i = 0; i < kSpec.columns / 2; ++i) scores[i] = 0.0F;
    add_scores<L::kKeyColumns>(scores, queries, keys(stage));
    if constexpr (kSpec.has(Feature::kQv)) {
      add_scores<L::kValueColumns>(scores, queries + kKeySteps, values(stage));
    }
  }

  OF_DEVICE static void gemm_pv(Sums& sums, const Probs& probs, int stage) {
    using Tile = TileOf<L::kValueColumns>;
    const uint32_t lane_address =
        values(stage) + Tile::offset(tile::lane() % 16, tile::lane() / 16 * 16);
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
            float* sum = sums + 16 * piece + 8 * half;
            ptx::mma<kProductType>(sum, probs[step], widen(low, 0), widen(high, 0));
            ptx::mma<kProductType>(sum + 4, probs[step], widen(low, 1), widen(high, 1));
          } else {
            ptx::mma<kProductType>(sums + 8 * piece + 4 * half, probs[step], b[2 * half],
                                   b[2 * half + 1]);
          }
        }
      }
    }
  }

 private:
  template <int kColumns>
  using TileOf = typename L::template Tile<kColumns>;

  OF_DEVICE static auto& stage_at(int stage) {
    return ptx::shared_memory<typename L::Shared>().stages[warp()][stage];
  }
  OF_DEVICE static uint32_t keys(int stage) { return ptx::shared_address(&stage_at(stage).keys); }
  OF_DEVICE static uint32_t values(int stage) {
    return ptx::shared_address(&stage_at(stage).values);
  }

  OF_DEVICE static uint32_t widen(uint32_t word, int half) {
    return ptx::widen_e4m3(static_cast<uint16_t>(word >> 16 * half));
  }

  // Pages are looked up a step early, so that copies do not wait for the table. That gains 0.7%
  // with steps of 16 keys, but loses up to 4% with steps of 32.
  OF_DEVICE bool looks_ahead() const {
    return (kSpec.columns == 16 && problem_.cache.paged()) || is_masked();
  }

  OF_DEVICE bool is_masked() const { return kSpec.has(Feature::kMask) && problem_.mask.present(); }

  // Whether the mask shows a key to any row. Others are not read, as in a static cache's unused
  // end.
  OF_DEVICE bool is_shown(int32_t key) const {
    const Tensor& mask = problem_.mask;
    const int count = (mask.row_stride | mask.head_stride) == 0 ? 1 : rows_.count();
    uint32_t shown = 0;
    for (int row = 0; row < count; ++row) {
      shown |= *mask.at<const uint8_t>(rows_.batch, rows_.token(row), rows_.head(row), key);
    }
    return shown != 0;
  }

  // Lane n gets the slot of the warp's key n.
  OF_DEVICE KeySlot locate(int32_t block) {
    if (block >= segment_.blocks.end) return {};
    const int32_t key = first_key(block) + tile::lane();
    if (tile::lane() >= kSpec.columns || !segment_.keys.contains(key)) return {};
    KeySlot slot = locate_key(problem_, segment_.sequence.keys, key);
    const bool shown = !is_masked() || is_shown(key);
    spoiled_ = spoiled_ || (shown && !slot.valid);
    slot.valid &= shown;
    return slot;
  }

  // Up to eight lanes copy 128 bytes of a row together. `find(row)` gives the row's first byte, and
  // how many it has.
  struct Source {
    const unsigned char* bytes;
    int size;
  };
  template <int kColumns, typename Find>
  OF_DEVICE static void copy_found_rows(uint32_t target, Find find) {
    constexpr int kPieces = kColumns * L::kElementBytes / 16;
    constexpr int kLanes = min_of(kPieces, 8);
    // Whole lines gain 30% for rows of 64 bytes, but lose 12% for those that straddle lines.
    constexpr bool kWholeLine = kLanes < 8;
    const int part = tile::lane() % kLanes;
    const int first_byte = 16 * (slice() * kPieces + part);
    OF_UNROLL
    for (int n = 0; n < kSpec.columns * kLanes / 32; ++n) {
      const int row = n * (32 / kLanes) + tile::lane() / kLanes;
      const Source source = find(row);
      OF_UNROLL
      for (int byte = 0; byte < 16 * kPieces; byte += 16 * kLanes) {
        ptx::copy_async_once<kWholeLine>(target + TileOf<kColumns>::offset(row, 16 * part) + byte,
                                         source.bytes + first_byte + byte,
                                         first_byte + byte < source.size);
      }
    }
  }

  template <int kColumns>
  OF_DEVICE void copy_rows(uint32_t target, const Tensor& tensor, int32_t columns,
                           const KeySlot& slot, uint32_t present) const {
    const int64_t own_offset =
        tensor.offset(slot.entry, slot.row, rows_.kv_head) * L::kElementBytes;
    copy_found_rows<kColumns>(target, [&](int row) {
      return Source{static_cast<const unsigned char*>(tensor.data) + ptx::shuffle(own_offset, row),
                    (present >> row & 1U) != 0 ? columns * L::kElementBytes : 0};
    });
  }

  template <int kColumns>
  OF_DEVICE void copy_adjacent_rows(uint32_t target, const Tensor& tensor, int32_t key) const {
    const SequenceSpan& span = segment_.sequence.keys;
    const auto* first =
        static_cast<const unsigned char*>(tensor.data) +
        tensor.offset(span.entry, span.start + key, rows_.kv_head) * L::kElementBytes;
    copy_found_rows<kColumns>(target, [&](int row) {
      return Source{first + row * tensor.row_stride * L::kElementBytes, INT32_MAX};
    });
  }

  template <int kColumns>
  OF_DEVICE static void add_scores(Scores& scores, const uint32_t (*queries)[4], uint32_t address) {
    constexpr int kBytes = kColumns * L::kElementBytes;
    const int lane = tile::lane();
    const uint32_t lane_address =
        address + TileOf<kColumns>::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16);
    OF_UNROLL
    for (int piece = 0; piece < kBytes / 32; ++piece) {
      OF_UNROLL
      for (int step = 0; step < kSpec.columns / 16; ++step) {
        uint32_t b[4];
        ptx::load_matrices(b, TileOf<kColumns>::moved(lane_address, step, piece));
        OF_UNROLL
        for (int half = 0; half < 2; ++half) {
          float* score = scores + 8 * step + 4 * half;
          if constexpr (kFp8) {
            OF_UNROLL
            for (int n = 0; n < 2; ++n) {
              ptx::mma<kProductType>(score, queries[2 * piece + n], widen(b[2 * half + n], 0),
                                     widen(b[2 * half + n], 1));
            }
          } else {
            ptx::mma<kProductType>(score, queries[piece], b[2 * half], b[2 * half + 1]);
          }
        }
      }
    }
  }

  const Problem& problem_;
  const Segment& segment_;
  const PackGqaRows& rows_;
  bool whole_rows_;  // rows are evenly spaced, and fill the tile
  bool spoiled_ = false;
  KeySlot next_slot_{};  // in the next block to fetch, if it looks ahead
};

}  // namespace oneflash::decode
