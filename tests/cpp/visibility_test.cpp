#include "core/visibility.h"

#include <gtest/gtest.h>

#include <random>

namespace oneflash {
namespace {

constexpr int32_t kNone = Window::kUnbounded;

// The definition, in arithmetic that cannot overflow.
bool sees(const Band& band, int64_t query, int64_t key) {
  const Window& window = band.window;
  const int64_t position = query + (window.top_left ? 0 : band.keys - band.queries);
  return (window.left == kNone || key >= position - window.left) &&
         (window.right == kNone || key <= position + window.right) &&
         (window.chunk == 0 || (position >= 0 && key / window.chunk == position / window.chunk));
}

template <bool kRowsAreKeys>
void check_row_ranges(const Band& band, std::mt19937& engine) {
  const int32_t rows = kRowsAreKeys ? band.keys : band.queries;
  const int32_t columns = kRowsAreKeys ? band.queries : band.keys;
  if (rows == 0) return;
  const auto begin = static_cast<int32_t>(engine() % rows);
  const Range tile{begin, begin + 1 + static_cast<int32_t>(engine() % (rows - begin))};
  for (int32_t column = -1; column <= columns; ++column) {
    int32_t seen = 0;
    for (int32_t row = tile.begin; row < tile.end; ++row) {
      const bool visible = 0 <= column && column < columns &&
                           (kRowsAreKeys ? sees(band, column, row) : sees(band, row, column));
      ASSERT_EQ(band.columns_of<kRowsAreKeys>(row).contains(column), visible);
      seen += visible ? 1 : 0;
    }
    ASSERT_EQ(band.seen_by_any<kRowsAreKeys>(tile).contains(column), seen > 0);
    ASSERT_EQ(band.seen_by_all<kRowsAreKeys>(tile).contains(column), seen == tile.size());
  }
}

TEST(Band, RangesMatchTheDefinition) {
  std::mt19937 engine(1);
  const auto below = [&](uint32_t bound) { return static_cast<int32_t>(engine() % bound); };
  const auto reach = [&] { return below(3) == 0 ? kNone : below(12); };
  for (int round = 0; round < 5000 && !HasFatalFailure(); ++round) {
    const Band band{{reach(), reach(), below(2) * below(9), below(2) == 0}, below(20), below(20)};
    check_row_ranges<false>(band, engine);
    check_row_ranges<true>(band, engine);
  }
}

TEST(Band, HoldsAtTheLimits) {
  constexpr int32_t kMost = kMaxSequence;
  constexpr int32_t kSizes[] = {1, 2, 3, kMost / 2, kMost - 2, kMost - 1, kMost};
  std::mt19937 engine(1);
  const auto size = [&] { return kSizes[engine() % std::size(kSizes)]; };
  const auto reach = [&] { return engine() % 5 == 0 ? 0 : size(); };
  for (int round = 0; round < 100000; ++round) {
    const Band band{
        {reach(), reach(), engine() % 2 == 0 ? 0 : size(), engine() % 2 == 0}, size(), size()};
    const int32_t query = min_of(size(), band.queries) - 1;
    const Range keys = band.keys_of(query);
    for (const int32_t key : {keys.begin - 1, keys.begin, keys.end - 1, keys.end, size() - 1}) {
      if (key < 0 || key >= band.keys) continue;
      ASSERT_EQ(keys.contains(key), sees(band, query, key)) << round;
      ASSERT_EQ(band.queries_of(key).contains(query), sees(band, query, key)) << round;
    }
  }
}

TEST(Blocks, TouchingMatchesACount) {
  constexpr int32_t kSize = 4;
  for (int32_t begin = 0; begin < 14; ++begin) {
    for (int32_t end = 0; end < 14; ++end) {
      for (int32_t block = 0; block < 5; ++block) {
        const int32_t shared = min_of(end, (block + 1) * kSize) - max_of(begin, block * kSize);
        EXPECT_EQ(blocks_touching({begin, end}, kSize).contains(block), shared > 0);
      }
    }
  }
}

TEST(TileMask, AReferenceOutsideTheBitsHidesItsTile) {
  int32_t states[] = {0, 1, 2, 3, -1, INT32_MIN, INT32_MAX};
  uint32_t bits[kMaskTile * kMaskTile / 32] = {};
  const TileMask mask{.tiles = {states, 0, 0, 0, 1, DType::kI32}, .bits = bits, .count = 1};
  for (int32_t tile = 0; tile < 7; ++tile) {
    EXPECT_EQ(tile_state(mask, 0, 0, 0, tile), tile <= 2 ? tile : TileMask::kHidden);
  }
  EXPECT_EQ(tile_bits(mask, TileMask::kFirstPartial, kMaskTile + 5), &bits[20]);
}

}  // namespace
}  // namespace oneflash
