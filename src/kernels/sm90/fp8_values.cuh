// The two forms into which an FP8 V is copied for the forward.
#pragma once

#include "kernels/common/portion.cuh"
#include "kernels/sm90/layout.h"

namespace oneflash::sm90 {

// For heads up to 128, to float16.
template <KernelSpec kSpec>
struct WidenValues {
  using Layout = common::PortionLayout<kSpec>;
  using Params = WidenParams;

  OF_DEVICE static void run(const Params& params) {
    constexpr int kRows = Params::kPieceRows / 2;  // of each half of a warp
    const common::Extents& extents = params.extents;
    const int column = tile::lane() % 16 * 8;
    common::for_each_piece<32>(params.portion, [&](int64_t head, int32_t piece) {
      auto place = common::VectorPlace::of_head(head, extents.heads);
      place.row = piece * Params::kPieceRows + tile::lane() / 16 * kRows;
      const int32_t rows = column < extents.columns ? extents.rows - place.row : 0;
      const auto* source = params.narrow.at<const uint8_t>(place.entry, place.row, place.head);
      auto* target =
          static_cast<tile::Words4*>(params.wide.data) + place.in(params.wide, column) / 8;
      source += column;
      tile::Words2 loaded[kRows] = {};
      OF_UNROLL
      for (int n = 0; n < kRows; ++n, source += params.narrow.row_stride) {
        if (n < rows) loaded[n] = *reinterpret_cast<const tile::Words2*>(source);
      }
      OF_UNROLL
      for (int n = 0; n < kRows; ++n, target += params.wide.row_stride / 8) {
        if (n < rows) *target = widen(loaded[n]);
      }
    });
  }

 private:
  OF_DEVICE static tile::Words4 widen(const tile::Words2& narrow) {
    tile::Words4 pairs{};
    OF_UNROLL
    for (int i = 0; i < 4; ++i) {
      pairs.word[i] = ptx::widen_e4m3(static_cast<uint16_t>(narrow.word[i / 2] >> i % 2 * 16));
    }
    return pairs;
  }
};

// For wider heads. wgmma cannot transpose 8-bit operands, so each block of keys becomes a matrix of
// columns by keys, zero past the sequence's end. Within each 16, the keys go in the order in which
// a quad holds their P: 0 1 8 9, 2 3 10 11 and so on.
template <KernelSpec kSpec>
struct TransposeValues {
  using Layout = common::PortionLayout<kSpec>;
  using Params = TransposeParams;

  OF_DEVICE static void run(const Params& params) {
    common::for_each_piece<kBlockThreads>(params.portion, [&](int64_t head, int32_t piece) {
      const auto index = static_cast<uint32_t>(head * params.portion.pieces + piece);
      if (index < params.schedule.items()) transpose_block(params, index);
    });
  }

 private:
  static constexpr int kBlockThreads = 128;

  OF_DEVICE static void transpose_block(const Params& params, uint32_t index) {
    const Problem& problem = params.problem;
    const int block_keys = params.schedule.tile_rows;
    const WorkItem item = work_item(problem, params.schedule, index);
    const int first_key = ptx::thread_index() % 8 * 16;
    if (!item.has_work(true) || first_key >= block_keys) return;
    const SequenceSpan& span = item.sequence.keys;
    const int64_t block =
        first_block(problem.keys, span, item.batch, block_keys) + item.row / block_keys;
    const auto* source =
        problem.v.at<const uint8_t>(span.entry, span.start + item.row + first_key, item.head);
    const int32_t keys = span.length - item.row - first_key;

    // A thread turns 16 keys by 8 columns, so that a warp reads and writes whole sectors.
    OF_NO_UNROLL
    for (int column = ptx::thread_index() % kBlockThreads / 8 * 8; column < problem.value_dim;
         column += kBlockThreads) {
      tile::Words2 rows[16] = {};
      OF_UNROLL
      for (int key = 0; key < 16; ++key) {
        const uint8_t* at = source + key * problem.v.row_stride + column;
        if (key < keys) rows[key] = *reinterpret_cast<const tile::Words2*>(at);
      }
      auto* target = params.transposed.at<uint8_t>(block, column, item.head) + first_key;
      OF_UNROLL
      for (int n = 0; n < 8; ++n) {
        *reinterpret_cast<tile::Words4*>(target + n * tile::kPanelWidth) = column_of(rows, n);
      }
    }
  }

  OF_DEVICE static tile::Words4 column_of(const tile::Words2 (&rows)[16], int column) {
    const auto two_columns = [&](int key) {
      return ptx::permute_bytes(rows[key].word[column / 4], rows[key + 1].word[column / 4],
                                column % 4 < 2 ? 0x5140 : 0x7362);
    };
    tile::Words4 keys{};
    OF_UNROLL
    for (int n = 0; n < 4; ++n) {
      keys.word[n] = ptx::permute_bytes(two_columns(2 * n), two_columns(2 * n + 8),
                                        column % 2 == 0 ? 0x5410 : 0x7632);
    }
    return keys;
  }
};

}  // namespace oneflash::sm90
