// Statistical tests of the dropout mask. Each bound is five standard deviations.
#include "core/dropout.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace oneflash {
namespace {

constexpr int32_t kSide = 512;
constexpr double kBound = 5;

struct Source {
  int64_t seed = 1;
  int64_t offset = 0;
  int32_t batch = 0;
  int32_t head = 0;
  int32_t first_query = 0;
  int32_t first_key = 0;
};

// A square of the mask, scaled to mean 0 and variance 1.
std::vector<double> draw(const Source& source, double share) {
  const int64_t state[] = {source.seed, source.offset};
  const auto stream = DropoutStream::of({{state, 1, 0, DType::kI64}}, source.batch, source.head);
  const uint32_t threshold = dropout_threshold(share);
  std::vector<double> values;
  for (int32_t query = 0; query < kSide; ++query) {
    for (int32_t key = 0; key < kSide; ++key) {
      const bool kept = stream.keeps(source.first_query + query, source.first_key + key, threshold);
      values.push_back(((kept ? 0 : 1) - share) / std::sqrt(share * (1 - share)));
    }
  }
  return values;
}

// In standard deviations.
double correlation(const std::vector<double>& first, const std::vector<double>& second) {
  double sum = 0;
  for (size_t index = 0; index < first.size(); ++index) sum += first[index] * second[index];
  return std::abs(sum) / kSide;
}

TEST(Dropout, ThresholdsCoverTheRange) {
  EXPECT_EQ(dropout_threshold(1e-30), 0);
  EXPECT_EQ(dropout_threshold(0.5), 16384);
  EXPECT_EQ(dropout_threshold(0.9999999), 32767);
}

TEST(Dropout, SignsAgreeWithComparisons) {
  for (const uint32_t threshold : {1U, 3277U, 16384U, 32767U}) {
    for (const uint32_t low : {0U, threshold - 1, threshold, 32767U}) {
      for (const uint32_t high : {0U, threshold - 1, threshold, 32767U}) {
        const DropoutBlock block{{high << 16U | low, 0}};
        EXPECT_EQ((block.kept_signs(0, threshold) & 0x8000U) != 0, block.keeps(0, 0, threshold));
        EXPECT_EQ(block.kept_signs(0, threshold) >> 31U != 0, block.keeps(0, 1, threshold));
      }
    }
  }
}

TEST(Dropout, DropsItsShareOverallAndInEachRowAndColumn) {
  for (const double share : {0.1, 0.5, 0.9}) {
    const std::vector<double> values = draw({}, share);
    EXPECT_LT(correlation(values, std::vector<double>(values.size(), 1)), kBound);
    for (const bool by_row : {false, true}) {
      std::vector<double> sums(kSide);
      for (size_t index = 0; index < values.size(); ++index) {
        sums[by_row ? index / kSide : index % kSide] += values[index];
      }
      double chi_squared = 0;
      for (const double sum : sums) chi_squared += sum * sum / kSide;
      EXPECT_NEAR(chi_squared, kSide, kBound * std::sqrt(2 * kSide)) << share;
    }
  }
}

TEST(Dropout, NeighboursAreUncorrelated) {
  const std::vector<double> values = draw({}, 0.3);
  for (const int32_t down : {0, 1, 8, 16, 1 << 29}) {
    for (const int32_t across : {0, 1, 8, 16, 1 << 29}) {
      if (down == 0 && across == 0) continue;
      EXPECT_LT(correlation(values, draw({.first_query = down, .first_key = across}, 0.3)), kBound)
          << down << ", " << across;
    }
  }
}

TEST(Dropout, SeedsOffsetsBatchesAndHeadsAreUncorrelated) {
  std::vector<std::vector<double>> masks;
  for (const Source& source :
       {Source{}, Source{.seed = 2}, Source{.seed = 0, .offset = 1}, Source{.offset = 1},
        Source{.offset = 4}, Source{.offset = 1LL << 32}, Source{.batch = 1}, Source{.head = 1},
        Source{.batch = 1, .head = 1}}) {
    masks.push_back(draw(source, 0.5));
    for (size_t other = 0; other + 1 < masks.size(); ++other) {
      EXPECT_LT(correlation(masks.back(), masks[other]), kBound) << masks.size() << ", " << other;
    }
  }
}

}  // namespace
}  // namespace oneflash
