#include "core/sequence.h"

#include "api/index_check.h"
#include "arrays.h"
#include "core/error.h"

namespace oneflash::testing {
namespace {

IndexArray view(const std::vector<int64_t>& values, int64_t columns = 1) {
  return {values.data(), columns, 1, DType::kI64};
}

TEST(Sequence, PackedRowsFollowTheirOffsetsAndLengths) {
  const std::vector<int64_t> offsets{1, 4, 4, 9};
  const std::vector<int64_t> used{2, 0, 5};
  const RowLayout layout{view(offsets), view(used), 10, 1, 10};
  const SequenceSpan first = locate_rows(layout, 3, 0);
  EXPECT_EQ(std::tuple(first.start, first.length, first.room, first.valid),
            std::tuple(1, 2, 3, true));
  EXPECT_EQ(locate_rows(layout, 3, 1).room, 0);
  EXPECT_EQ(locate_rows(layout, 3, 2).length, 5);
}

TEST(Sequence, AnOffsetOutOfOrderSpoilsItsNeighbours) {
  const std::vector<int64_t> offsets{0, 2, 7, 5, 8, 9};
  const RowLayout layout{view(offsets), {}, 10, 1, 10};
  for (int32_t index = 0; index < 5; ++index) {
    EXPECT_EQ(locate_rows(layout, 5, index).valid, index == 0 || index == 4) << index;
  }
}

TEST(Sequence, PagedKeysCountPaddingAndAppendedRows) {
  const std::vector<int64_t> table{9, 9, 9, 2, 0, 1};
  const std::vector<int64_t> entry{1};
  const std::vector<int64_t> filled{7};
  const std::vector<int64_t> padding{3};
  Problem problem{.batch = 1, .keys = {{}, view(filled), 4, 3, 12}};
  problem.cache = {view(table, 3), view(entry), view(padding), 2, 3};
  problem.append = {.k = {.dtype = DType::kF32}, .layout = {{}, {}, 2, 1, 2}};
  const SequenceSpan keys = locate_keys(problem, 0);
  ASSERT_TRUE(keys.valid);
  ASSERT_EQ(keys.length, 6);
  const std::pair<int32_t, int32_t> slots[] = {{2, 3}, {0, 0}, {0, 1}, {0, 2}, {0, 3}, {1, 0}};
  for (int32_t key = 0; key < keys.length; ++key) {
    const KeySlot slot = locate_key(problem, keys, key);
    EXPECT_EQ(std::pair(slot.entry, slot.row), slots[key]);
  }
}

constexpr int32_t kBatch = 2;
constexpr int32_t kRows = 6;

// Some of the index arrays, now and then with a wild value. `arrays` owns them.
Problem random_problem(std::mt19937& engine, std::deque<std::vector<int64_t>>& arrays) {
  constexpr int64_t kWild[] = {-1, 7, 13, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, 1LL << 32};
  const auto maybe = [&](std::vector<int64_t> values, int64_t columns = 1) {
    for (int64_t& value : values) {
      if (engine() % 12 != 0) continue;
      value = engine() % 2 == 0 ? kWild[engine() % 8] : static_cast<int64_t>(engine() % 7);
    }
    return engine() % 2 == 0 ? view(arrays.emplace_back(values), columns) : IndexArray{};
  };
  Problem problem{.batch = kBatch};
  problem.queries = {maybe({0, 3, 6}), maybe({2, 3}), kRows, kBatch, kRows};
  problem.keys = {maybe({0, 3, 6}), maybe({2, 1}), kRows, kBatch, kRows};
  problem.cache = {maybe({0, 1, 1, 0}, 2), {}, maybe({1, 0}), kBatch, 2};
  if (problem.cache.paged() || !problem.keys.packed()) problem.cache.batch_index = maybe({1, 0});
  if (problem.cache.paged()) problem.keys.longest = 2 * kRows;
  if (problem.keys.used.present() && engine() % 2 == 0) {
    problem.append = {.k = {.dtype = DType::kF32},
                      .layout = {maybe({0, 1, 1}), {}, 1, kBatch, 1},
                      .positions = maybe({0, 1}),
                      .rotary_dim = 2,
                      .rotary_rows = 5};
  }
  return problem;
}

// Whatever the arrays hold, every row found is inside its tensor. And the raising check refuses
// exactly the calls in which something is marked invalid.
TEST(Sequence, StaysInBoundsAndAgreesWithTheIndexCheck) {
  std::mt19937 engine(1);
  int refused = 0;
  for (int round = 0; round < 20000; ++round) {
    std::deque<std::vector<int64_t>> arrays;
    const Problem problem = random_problem(engine, arrays);
    const bool flat = problem.keys.packed() && !problem.cache.paged();
    bool valid = true;
    for (int32_t index = 0; index < kBatch; ++index) {
      const Sequence sequence = locate(problem, index);
      valid = valid && sequence.valid();
      const SequenceSpan& queries = sequence.queries;
      ASSERT_TRUE(0 <= queries.start && 0 <= queries.length && queries.length <= queries.room &&
                  queries.start + queries.room <= kRows);
      ASSERT_GE(sequence.keys.length, 0);
      for (int32_t key = 0; key < sequence.keys.length; ++key) {
        const KeySlot slot = locate_key(problem, sequence.keys, key);
        valid = valid && slot.valid;
        ASSERT_TRUE((Range{0, flat ? 1 : kBatch}.contains(slot.entry) &&
                     Range{0, kRows}.contains(slot.row)));
      }
    }
    try {
      api::check_indices(problem);
      ASSERT_TRUE(valid) << round;
    } catch (const Error& error) {
      ASSERT_FALSE(valid) << round << ": " << error.what();
      const bool blames_rotary = std::strstr(error.what(), "rotary") != nullptr;
      ASSERT_TRUE(!blames_rotary || problem.append.rotary_dim != 0) << round;
      ++refused;
    }
  }
  EXPECT_GT(refused, 2000);
  EXPECT_LT(refused, 18000);
}

}  // namespace
}  // namespace oneflash::testing
