// Which keys a query sees: by position (lengths, windows, chunks), and by a given mask.
#pragma once

#include "core/problem.h"

namespace oneflash {

// A window applied to one sequence. Both bounds of `keys_of` and of `queries_of` only ever grow
// with their argument, so a tile's reach follows from its first and last row.
struct Band {
  Window window;
  int32_t queries;
  int32_t keys;

  // A query's position among the keys is its index plus this.
  OF_PORTABLE constexpr int32_t shift() const { return window.top_left ? 0 : keys - queries; }

  OF_PORTABLE constexpr Range keys_of(int32_t query) const {
    return around(min_of(query, queries) + shift(), window.left, window.right, 0, keys);
  }

  OF_PORTABLE constexpr Range queries_of(int32_t key) const {
    const Range positions =
        around(min_of(key, keys), window.right, window.left, shift(), queries + shift());
    return {positions.begin - shift(), positions.end - shift()};
  }

  // What a row sees, where rows are queries, or if `kRowsAreKeys` keys.
  template <bool kRowsAreKeys>
  OF_PORTABLE constexpr Range columns_of(int32_t row) const {
    return kRowsAreKeys ? queries_of(row) : keys_of(row);
  }

  // The columns that some of `rows` see. `rows` is not empty.
  template <bool kRowsAreKeys>
  OF_PORTABLE constexpr Range seen_by_any(Range rows) const {
    return {columns_of<kRowsAreKeys>(rows.begin).begin, columns_of<kRowsAreKeys>(rows.end - 1).end};
  }

  // The columns that all of `rows` see, and that so need no masking. `rows` is not empty.
  template <bool kRowsAreKeys>
  OF_PORTABLE constexpr Range seen_by_all(Range rows) const {
    return {columns_of<kRowsAreKeys>(rows.end - 1).begin, columns_of<kRowsAreKeys>(rows.begin).end};
  }

 private:
  // Positions near `centre`, kept within [low, high]. All arguments are within +-2^30, and the
  // order of the operations keeps every sum inside int32.
  OF_PORTABLE constexpr Range around(int32_t centre, int32_t before, int32_t after, int32_t low,
                                     int32_t high) const {
    int32_t begin = centre - before;
    int32_t end = min_of(centre, kMaxSequence - 2) + after + 1;
    if (centre > kMaxSequence - 2 && end < high) end += centre - (kMaxSequence - 2);
    if (window.chunk != 0) {
      const int32_t remainder = centre % window.chunk;
      const int32_t first = centre - (remainder < 0 ? remainder + window.chunk : remainder);
      begin = max_of(begin, first);
      end = min_of(end, min_of(first, INT32_MAX - window.chunk) + window.chunk);
    }
    return {clamp_to(begin, low, high), clamp_to(end, low, high)};
  }
};

// The blocks of `size` that overlap `range`.
OF_PORTABLE constexpr Range blocks_touching(Range range, int32_t size) {
  return range.empty() ? Range{0, 0} : Range{range.begin / size, ceil_div(range.end, size)};
}

// A reference to bits that do not exist becomes kHidden.
OF_PORTABLE constexpr int32_t checked_state(const TileMask& mask, int32_t state) {
  return state < 0 || state - TileMask::kFirstPartial >= mask.count ? TileMask::kHidden : state;
}

// The entries of a listed mask for one tile of queries, or of keys.
OF_PORTABLE Range listed_entries(const TileMask& mask, bool of_keys, int32_t batch, int32_t head,
                                 int32_t tile) {
  const Tensor& lists = of_keys ? mask.key_lists : mask.tiles;
  const auto* bounds = lists.at<const int32_t>(batch, tile, head);
  return {clamp_to(bounds[0], 0, mask.entry_count),
          clamp_to(bounds[lists.column_stride], 0, mask.entry_count)};
}

OF_PORTABLE int32_t state_in_table(const TileMask& mask, int32_t batch, int32_t head,
                                   int32_t query_tile, int32_t key_tile) {
  return checked_state(mask, *mask.tiles.at<const int32_t>(batch, query_tile, head, key_tile));
}

OF_PORTABLE int32_t tile_state(const TileMask& mask, int32_t batch, int32_t head,
                               int32_t query_tile, int32_t key_tile) {
  if (!mask.is_listed()) return state_in_table(mask, batch, head, query_tile, key_tile);
  for (Range rest = listed_entries(mask, false, batch, head, query_tile); !rest.empty();) {
    const int32_t middle = rest.begin + rest.size() / 2;
    const TileMask::Entry entry = mask.entries[middle];
    if (entry.tile == key_tile) return checked_state(mask, entry.state);
    rest = entry.tile < key_tile ? Range{middle + 1, rest.end} : Range{rest.begin, middle};
  }
  return TileMask::kHidden;
}

// The words of one query's row in a partly visible tile.
OF_PORTABLE const uint32_t* tile_bits(const TileMask& mask, int32_t state, int32_t query) {
  constexpr int32_t kWords = kMaskTile / 32;
  return mask.bits +
         (int64_t{state - TileMask::kFirstPartial} * kMaskTile + query % kMaskTile) * kWords;
}

// Whether the call's mask, in either form, shows one score.
OF_PORTABLE bool mask_shows(const Problem& problem, int32_t batch, int32_t head, int32_t query,
                            int32_t key) {
  if (problem.mask.present()) return *problem.mask.at<const uint8_t>(batch, query, head, key) != 0;
  const TileMask& mask = problem.tile_mask;
  if (!mask.tiles.present()) return true;
  const int32_t state = tile_state(mask, batch, head, query / kMaskTile, key / kMaskTile);
  if (state < TileMask::kFirstPartial) return state == TileMask::kVisible;
  return (tile_bits(mask, state, query)[key % kMaskTile / 32] >> key % 32 & 1U) != 0;
}

}  // namespace oneflash
