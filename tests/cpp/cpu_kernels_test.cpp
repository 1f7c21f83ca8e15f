// The conversions and the functions that each instruction set approximates.
#include "arrays.h"
#include "cpu/kernels.h"

namespace oneflash::testing {
namespace {

ON_EACH_INSTRUCTION_SET(Kernels);

constexpr int32_t kNarrowTypes[] = {ONEFLASH_FLOAT16, ONEFLASH_BFLOAT16, ONEFLASH_FLOAT8_E4M3};

uint32_t narrowed(int32_t dtype, float value) {
  alignas(64) float row[cpu::kGranule] = {value};
  uint32_t code = 0;
  const void* start = &code;
  cpu::choose_kernels().narrow({row, 0, 1, 1}, {&start, 1, 1, 1, static_cast<DType>(dtype)});
  return code;
}

TEST_P(Kernels, WidensEveryCodeExactly) {
  for (const int32_t dtype : kNarrowTypes) {
    for (uint32_t code = 0; code < 1U << (8 * bytes_in(dtype)); ++code) {
      alignas(64) float row[cpu::kGranule];
      const void* start = &code;
      cpu::choose_kernels().widen({&start, 1, 1, 1, static_cast<DType>(dtype)}, {row, 0, 1, 1});
      const double expected = decode(dtype, code);
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(row[0]) : row[0] == expected) << code;
    }
  }
}

TEST_P(Kernels, NarrowsToNearestEven) {
  for (const int32_t dtype : kNarrowTypes) {
    const uint32_t sign = 1U << (8 * bytes_in(dtype) - 1);
    for (uint32_t code = 0; std::isfinite(decode(dtype, code + 1)); ++code) {
      const auto middle = static_cast<float>((decode(dtype, code) + decode(dtype, code + 1)) / 2);
      ASSERT_EQ(narrowed(dtype, std::nextafter(middle, 0.0F)), code);
      ASSERT_EQ(narrowed(dtype, -middle), sign + code + code % 2);
      ASSERT_EQ(narrowed(dtype, std::nextafter(middle, INFINITY)), code + 1);
    }
    EXPECT_TRUE(std::isnan(decode(dtype, narrowed(dtype, std::bit_cast<float>(0xFFFFFFFFU)))));
    for (const float large : {3.4e38F, INFINITY}) {
      EXPECT_EQ(decode(dtype, narrowed(dtype, large)),
                dtype == ONEFLASH_FLOAT8_E4M3 ? 448 : INFINITY);
    }
  }
}

float probability(float score) {
  alignas(64) float row[cpu::kLine] = {score};
  alignas(64) const float lse[cpu::kLine] = {};
  cpu::choose_kernels().probabilities({row, 0, 1, 1}, lse);
  return row[0];
}

TEST_P(Kernels, TheExponentialIsAccurate) {
  for (int step = 0; step < 8000; ++step) {
    const float x = -0.01F * static_cast<float>(step);
    // Scaling x to base 2 rounds it, which costs in proportion.
    ASSERT_NEAR(probability(x) / std::exp(double{x}), 1, 3e-7 - 1e-7 * x) << x;
  }
  EXPECT_EQ(probability(0), 1);
  EXPECT_EQ(probability(-3.4e38F), 0);
  EXPECT_EQ(probability(-INFINITY), 0);
  EXPECT_TRUE(std::isnan(probability(NAN)));
}

TEST_P(Kernels, TheSoftcapIsAccurateNearZeroToo) {
  for (int step = -3000; step < 3000; ++step) {
    const float x = (step % 2 == 0 ? 1.0F : -1.0F) * std::exp(static_cast<float>(step) / 200);
    alignas(64) float row[cpu::kLine] = {x};
    cpu::choose_kernels().softcap({row, 0, 1, 1}, 1, nullptr);
    ASSERT_NEAR(row[0] / std::tanh(double{x}), 1, 5e-7) << x;
  }
}

}  // namespace
}  // namespace oneflash::testing
