// Swizzles and descriptors, against the layouts that the hardware defines; pipelines; divisors.
#include <gtest/gtest.h>

#include <set>

#include "core/divisor.h"
#include "kernels/decode/layout.h"
#include "kernels/tile/pipeline.h"
#include "kernels/tile/swizzle.h"

namespace oneflash::tile {
namespace {

TEST(Swizzle, IsTheXorOfAddressBitsWithinEachPanel) {
  using Tile = SwizzledTile<80, 256>;
  for (int row = 0; row < 80; ++row) {
    for (int byte = 0; byte < 256; ++byte) {
      const uint32_t plain = byte / 128 * 80 * 128 + row * 128 + byte % 128;
      ASSERT_EQ(Tile::offset(row, byte), plain ^ (plain >> 3 & 0x70));
    }
  }
}

TEST(Swizzle, SpreadsEightRowsOfAColumnOverAllBanks) {
  std::set<uint32_t> banks;
  for (int row = 8; row < 16; ++row) banks.insert(SwizzledTile<64, 128>::offset(row, 48) % 128);
  EXPECT_EQ(banks.size(), 8);
}

template <int kRowBytes>
void check_step_tile() {
  using Tile = decode::StepTile<32, kRowBytes>;
  std::set<uint32_t> pieces;
  for (int byte = 0; byte < kRowBytes; byte += 16) {
    std::set<uint32_t> banks;
    for (int row = 0; row < 32; ++row) {
      pieces.insert(Tile::offset(row, byte));
      if (row < 8) banks.insert(Tile::offset(row, byte) % 128);
      EXPECT_EQ(Tile::moved(Tile::offset(row % 16, byte % 32), row / 16, byte / 32),
                Tile::offset(row, byte));
    }
    EXPECT_EQ(banks.size(), 8U);
  }
  EXPECT_EQ(16 * pieces.size(), sizeof(Tile));
  EXPECT_LT(*pieces.rbegin(), sizeof(Tile));
}

TEST(Swizzle, FillsDecodesTilesWithoutConflicts) {
  check_step_tile<32>();
  check_step_tile<64>();
  check_step_tile<128>();
  check_step_tile<256>();
}

TEST(Swizzle, PadsTheLastPanel) {
  using Tile = SwizzledTile<64, 160>;
  EXPECT_EQ(sizeof(Tile), 64 * 256);
  EXPECT_EQ(Tile::kRowSteps, 5);
}

TEST(Descriptor, StepsAlongRowsThenToTheNextPanel) {
  constexpr uint32_t kAddress = 0x8400;
  int step = 0;
  for (const uint32_t start : {0, 32, 64, 96, 16384, 16416, 16448, 16480}) {
    EXPECT_EQ((SwizzledTile<128, 256>::along_rows(kAddress, step++)),
              0x4000004000010000U + (kAddress + start) / 16);
  }
}

TEST(Descriptor, StepsDownColumnsWithThePanelAsItsLeadingStride) {
  for (int step = 0; step < 8; ++step) {
    EXPECT_EQ((SwizzledTile<128, 256>::down_columns(0, step)),
              0x4000004004000000U + 2048 * step / 16);
    EXPECT_EQ((SwizzledTile<176, 256>::down_columns(0, step)),
              0x4000004005800000U + 2048 * step / 16);
  }
}

TEST(Ring, ParityFlipsEachLap) {
  PipelineState<3> state;
  for (uint32_t use = 0; use < 13; ++use, state.advance()) {
    EXPECT_EQ(state.stage, use % 3);
    EXPECT_EQ(state.full_parity(), use / 3 % 2);
    EXPECT_NE(state.empty_parity(), state.full_parity());
    EXPECT_EQ(PipelineState<3>::at(use).stage, state.stage);
    EXPECT_EQ(PipelineState<3>::at(use).lap, state.lap);
  }
}

TEST(Divisor, IsExactOnBothSidesOfTheFirstAndLastMultiples) {
  for (int64_t step = 1; step <= INT32_MAX; step += 1 + step / 300) {
    for (const int64_t value : {step, INT32_MAX / step, INT32_MAX / step / 2 + 1}) {
      const Divisor divisor(static_cast<int32_t>(value));
      const int64_t last = INT32_MAX / value * value;
      for (const int64_t number : {value - 1, value, last - 1, last, int64_t{INT32_MAX}}) {
        ASSERT_EQ(divisor.quotient(static_cast<int32_t>(number)), number / value) << value;
        ASSERT_EQ(divisor.remainder(static_cast<int32_t>(number)), number % value) << value;
      }
    }
  }
}

}  // namespace
}  // namespace oneflash::tile
