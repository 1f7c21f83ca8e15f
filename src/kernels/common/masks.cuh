// Kernels that make masks.
#pragma once

#include "core/dropout.h"
#include "kernels/attention/padding.cuh"
#include "kernels/common/grid.cuh"

namespace oneflash::common {

// A block packs one tile of a boolean mask into bits, and notes if it is all hidden or all visible.
// What lies past the mask's end counts as either.
template <KernelSpec kSpec>
struct MaskTiles {
  using Layout = ReducingLayout<kSpec>;
  using Params = MaskTilesParams;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kWords = kMaskTile / 32;

  OF_DEVICE static void run(const Params& params) {
    auto& shared = ptx::shared_memory<typename Layout::Shared>();
    const Extents& extents = params.extents;
    const int64_t tile_index = ptx::block_index();
    const VectorPlace place =
        VectorPlace::of(tile_index / extents.columns, extents.rows, extents.heads);
    const auto first_key = static_cast<int32_t>(tile_index % extents.columns) * kMaskTile;
    bool shows = false;
    bool hides = false;
    for (int slot = ptx::thread_index(); slot < kMaskTile * kWords; slot += kThreads) {
      const int32_t query = place.row * kMaskTile + slot / kWords;
      const int32_t key = first_key + slot % kWords * 32;
      const int count = query < params.queries ? clamp_to(params.keys - key, 0, 32) : 0;
      const uint32_t word =
          pack_word(params.mask.at<const uint8_t>(place.entry, query, place.head, key),
                    params.mask.column_stride, count);
      params.bits[tile_index * kMaskTile * kWords + slot] = word;
      shows = shows || word != 0;
      hides = hides || word != static_cast<uint32_t>((uint64_t{1} << count) - 1);
    }
    const uint32_t seen = (ptx::any(shows) ? 1U : 0U) | (ptx::any(hides) ? 2U : 0U);
    if (tile::lane() == 0) shared.partial[ptx::thread_index() / 32] = ptx::float_of(seen);
    ptx::sync_block();
    if (ptx::thread_index() != 0) return;
    uint32_t all_seen = 0;
    for (const float partial : shared.partial) all_seen |= ptx::bits_of(partial);
    const int32_t whole = all_seen == 1 ? TileMask::kVisible : TileMask::kHidden;
    params.tiles[tile_index] =
        all_seen == 3 ? static_cast<int32_t>(tile_index) + TileMask::kFirstPartial : whole;
  }

 private:
  OF_DEVICE static uint32_t pack_word(const uint8_t* flags, int64_t stride, int count) {
    uint32_t word = 0;
    if (count == 32 && stride == 1 && reinterpret_cast<uintptr_t>(flags) % 16 == 0) {
      const auto* pieces = reinterpret_cast<const tile::Words4*>(flags);
      const tile::Words4 piece[2] = {pieces[0], pieces[1]};
      OF_UNROLL
      for (int i = 0; i < 32; ++i) {
        word |= (piece[i / 16].word[i / 4 % 4] & 0xFFU << i % 4 * 8) != 0 ? 1U << i : 0U;
      }
    } else {
      for (int i = 0; i < count; ++i) word |= flags[i * stride] != 0 ? 1U << i : 0U;
    }
    return word;
  }
};

// Makes TileMask::quarters. A warp takes a pattern.
template <KernelSpec kSpec>
struct MaskQuarters {
  using Layout = PlainLayout<kSpec>;
  using Params = MaskQuartersParams;

  OF_DEVICE static void run(const Params& params) {
    constexpr int kWords = kMaskTile / 32;
    for (int64_t index = grid_thread() / 32; index < params.count; index += grid_threads() / 32) {
      uint32_t states = 0;
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int row = quarter / 2 * 64 + 2 * tile::lane();
        const uint32_t* words = params.bits + (index * kMaskTile + row) * kWords + quarter % 2 * 2;
        const bool shows = ptx::any((words[0] | words[1] | words[kWords] | words[kWords + 1]) != 0);
        const bool hides =
            ptx::any((words[0] & words[1] & words[kWords] & words[kWords + 1]) != ~0U);
        const int32_t whole = shows ? TileMask::kVisible : TileMask::kHidden;
        states |= static_cast<uint32_t>(shows && hides ? TileMask::kFirstPartial : whole)
                  << 2 * quarter;
      }
      if (tile::lane() == 0) params.quarters[index] = static_cast<uint8_t>(states);
    }
  }
};

// A warp looks at one tile of a per-key bias. It is hidden if none of its keys may get weight.
template <KernelSpec kSpec>
struct PaddingTiles {
  using Layout = PlainLayout<kSpec>;
  using Params = PaddingTilesParams;

  OF_DEVICE static void run(const Params& params) {
    pdl_begin();
    const Extents& extents = params.extents;
    const int64_t count = extents.vectors() * extents.columns;
    for (int64_t index = grid_thread() / 32; index < count; index += grid_threads() / 32) {
      const VectorPlace place = VectorPlace::of_head(index / extents.columns, extents.heads);
      const auto bias_of = [&](int64_t key) {
        const auto inside = static_cast<int32_t>(min_of<int64_t>(key, params.keys - 1));
        return tile::load_element(params.bias, place.in(params.bias, inside));
      };
      // Padding leaves one end or the other, so a few samples find a real key.
      float other =
          params.sees_all ? bias_of(int64_t{params.keys} * tile::lane() / 31) : -kInfinity;
      float own[kMaskTile / 32];
      OF_UNROLL
      for (int n = 0; n < kMaskTile / 32; ++n) {
        own[n] = bias_of(index % extents.columns * kMaskTile + 32 * n + tile::lane());
      }
      for (int distance = 16; distance > 0; distance /= 2) {
        other = ptx::max(other, ptx::shuffle_xor(other, distance));
      }
      bool counts = false;
      for (const float bias : own) counts |= attention::may_get_weight(bias, other);
      const int32_t state = ptx::any(counts) ? TileMask::kVisible : TileMask::kHidden;
      if (tile::lane() == 0) params.tiles[index] = state;
    }
  }
};

// Exports the dropout mask. A warp takes one query of one head.
template <KernelSpec kSpec>
struct DropoutMask {
  using Layout = PlainLayout<kSpec>;
  using Params = DropoutMaskProblem;

  OF_DEVICE static void run(const Params& problem) {
    const int64_t vectors = int64_t{problem.batch} * problem.queries * problem.heads;
    const Dropout& dropout = problem.dropout;
    for (int64_t index = grid_thread() / 32; index < vectors; index += grid_threads() / 32) {
      const VectorPlace place = VectorPlace::of(index, problem.queries, problem.heads);
      const DropoutStream stream =
          dropout.active() ? DropoutStream::of(dropout, place.entry, place.head) : DropoutStream{};
      for (int32_t key = tile::lane(); key < problem.keys; key += 32) {
        static_cast<uint8_t*>(problem.keep.data)[place.in(problem.keep, key)] =
            stream.keeps(place.row, key, dropout.threshold) ? 1 : 0;
      }
    }
  }
};

}  // namespace oneflash::common
