#include "core/schedule.h"

#include <gtest/gtest.h>

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "core/dense_order.h"

namespace oneflash {
namespace {

Problem dense_problem(int32_t batch, int32_t heads, int32_t queries, int32_t keys) {
  Problem problem{};
  problem.batch = batch;
  problem.heads = heads;
  problem.queries = {.rows = queries, .entries = batch, .longest = queries};
  problem.keys = {.rows = keys, .entries = batch, .longest = keys};
  return problem;
}

Schedule dense_schedule(const Problem& problem, int32_t tile_rows, int32_t row_step, bool by_keys,
                        int32_t section_rows) {
  const int32_t rows = by_keys ? problem.keys.rows : problem.queries.rows;
  return {.tile_rows = tile_rows,
          .heads = problem.heads,
          .sharing = 2,
          .section_rows = section_rows,
          .rows_are_keys = by_keys,
          .row_step = row_step,
          .slots = static_cast<uint32_t>(problem.batch * ceil_div(rows, tile_rows))};
}

// How often each (batch, head, row) is worked on.
auto coverage(const Problem& problem, const Schedule& schedule) {
  std::map<std::tuple<int32_t, int32_t, int32_t>, int> visits;
  for (uint32_t index = 0; index < schedule.items(); ++index) {
    const WorkItem item = work_item(problem, schedule, index);
    const WorkItem quick = work_item<true>(problem, schedule, index);
    EXPECT_EQ(std::tie(quick.batch, quick.head, quick.row, quick.sequence.keys.start),
              std::tie(item.batch, item.head, item.row, item.sequence.keys.start));
    EXPECT_TRUE(item.has_work(schedule.rows_are_keys));
    const int32_t end =
        min_of(item.row + schedule.tile_rows, item.rows(schedule.rows_are_keys).length);
    for (int32_t row = max_of(item.row, 0); row < end; ++row) {
      ++visits[{item.batch, item.head, row}];
    }
  }
  return visits;
}

TEST(Schedule, CoversEveryRowOfADenseBatchOnce) {
  for (const int32_t length : {1, 64, 191, 193, 500}) {
    for (const int32_t section_rows : {0, 2 * length, 100000}) {
      for (const auto& [row_step, by_keys] : {std::pair{192, false}, {64, false}, {192, true}}) {
        const Problem problem = dense_problem(3, 6, length, length);
        const auto visits =
            coverage(problem, dense_schedule(problem, 192, row_step, by_keys, section_rows));
        EXPECT_EQ(visits.size(), 3 * 6 * length);
        for (const auto& [place, count] : visits) ASSERT_EQ(count, 1);
      }
    }
  }
}

TEST(Schedule, CoversEveryRowOfAPackedBatchOnce) {
  const int32_t offsets[] = {0, 10, 10, 310};
  Problem problem = dense_problem(3, 4, 310, 310);
  problem.queries.offsets = problem.keys.offsets = {offsets, 1, 0, DType::kI32};
  std::vector<TileSlot> table(3, {2, 0, 3, 1, 0, locate(problem, 2)});
  table.push_back({0, 3, 1, 1, 0, locate(problem, 0)});
  auto slots = static_cast<uint32_t>(table.size());
  Schedule schedule = dense_schedule(problem, 128, 64, false, 300);
  schedule.table = table.data();
  schedule.slots_in_use = &slots;
  const auto visits = coverage(problem, schedule);
  EXPECT_EQ(visits.size(), 4 * 310);
  for (const auto& [place, count] : visits) ASSERT_EQ(count, 1);
}

TEST(Schedule, SplitsCoverEveryKeyOnceAndHavePartialResultsOfTheirOwn) {
  const Problem problem = dense_problem(3, 2, 300, 1000);
  Schedule schedule = dense_schedule(problem, 128, 64, false, 0);
  for (const int32_t count : {2, 7, 16}) {  // 16 is more than there are blocks
    for (const uint32_t tiles : {1U, 5U, schedule.most_items()}) {
      schedule.split_kv = {.tiles = tiles, .count = count};
      std::map<std::tuple<int32_t, int32_t, int32_t>, int32_t> covered;
      std::set<uint32_t> partials;
      for (uint32_t index = 0; index < schedule.split_items(); ++index) {
        KeySplit split;
        const WorkItem item = work_item(problem, schedule, index, &split);
        const Range share = split.share_of({0, 1000}, 128);
        int32_t& end = covered[{item.batch, item.head, item.row}];
        ASSERT_EQ(share.begin, end);
        end = share.end;
        if (split.is_partial()) partials.insert(split.partial());
      }
      EXPECT_EQ(covered.size(), schedule.most_items());
      for (const auto& [tile, end] : covered) ASSERT_EQ(end, 1000);
      EXPECT_EQ(partials.size(), tiles * count);
      EXPECT_EQ(*partials.rbegin(), tiles * count - 1);
    }
  }
}

void expect_same_order(const Problem& problem, const Schedule& schedule) {
  const DenseOrder order = DenseOrder::of(problem, schedule);
  const auto fields = [](const WorkItem& item, const KeySplit& split) {
    const auto& [queries, keys] = item.sequence;
    return std::tuple(item.batch, item.head, item.row, queries.entry, queries.length, keys.entry,
                      keys.length, split.index, split.count, split.partial());
  };
  for (uint32_t index = 0; index < schedule.split_items(); ++index) {
    KeySplit splits[2];
    const bool by_keys = schedule.rows_are_keys;
    const WorkItem quick = order.item(problem, schedule, index, by_keys ? nullptr : &splits[0]);
    const WorkItem general = work_item(problem, schedule, index, by_keys ? nullptr : &splits[1]);
    ASSERT_EQ(fields(quick, splits[0]), fields(general, splits[1]));
  }
}

TEST(Schedule, TheDenseOrderIsTheGeneralOne) {
  for (const int32_t length : {1, 193, 700}) {
    const Problem problem = dense_problem(3, 6, length, length + 100);
    for (const int32_t section_rows : {0, 2 * length, 5 * length, 100000}) {
      expect_same_order(problem, dense_schedule(problem, 128, 128, true, section_rows));
      Schedule schedule = dense_schedule(problem, 192, 64, false, section_rows);
      expect_same_order(problem, schedule);
      schedule.packing = GqaPacking::of(4);
      for (const uint32_t tiles : {1U, 5U, schedule.most_items()}) {
        schedule.split_kv = {.tiles = tiles, .count = 3};
        expect_same_order(problem, schedule);
      }
    }
  }
}

TEST(Schedule, TheTilesThatSeeMostComeFirstAndThePartTileIsTheCheapest) {
  const Problem problem = dense_problem(1, 2, 1024, 1024);
  std::vector<int32_t> query_rows;
  std::vector<int32_t> key_rows;
  for (uint32_t index = 0; index < 12; index += 2) {
    query_rows.push_back(
        work_item(problem, dense_schedule(problem, 192, 64, false, 4096), index).row);
    key_rows.push_back(
        work_item(problem, dense_schedule(problem, 192, 192, true, 4096), index).row);
  }
  EXPECT_EQ(query_rows, (std::vector{832, 640, 448, 256, 64, -128}));
  EXPECT_EQ(key_rows, (std::vector{0, 192, 384, 576, 768, 960}));
}

TEST(Schedule, RunsKeepNeighbouringTilesOfAHeadTogether) {
  const Problem problem = dense_problem(3, 6, 1300, 1300);
  for (const int32_t section_rows : {0, 5000, 100000}) {
    Schedule schedule = dense_schedule(problem, 128, 128, true, section_rows);
    schedule.log2_run = 2;
    expect_same_order(problem, schedule);
    const auto visits = coverage(problem, schedule);
    EXPECT_EQ(visits.size(), 3 * 6 * 1300);
    for (const auto& [place, count] : visits) ASSERT_EQ(count, 1);
  }
  for (uint32_t index = 0; index < 8 * 3; ++index) {
    const TilePlace place = place_in_sections(index, 3, 11, 3, 2);
    EXPECT_EQ(place.head, index / 4 % 3);
    EXPECT_EQ(place.rank, index / 12 * 4 + index % 4);
  }
}

TEST(Schedule, ASectionIsFinishedBeforeTheNextAndTheLastIsFull) {
  std::vector<std::set<uint32_t>> heads_by_turn(10);
  for (uint32_t index = 0; index < 10 * 3; ++index) {
    heads_by_turn[index / 3].insert(place_in_sections(index, 10, 3, 4).head);
  }
  for (size_t turn = 0; turn < heads_by_turn.size(); ++turn) {
    const uint32_t first = turn < 2 ? 0 : turn < 6 ? 2 : 6;
    EXPECT_GE(*heads_by_turn[turn].begin(), first);
    EXPECT_LT(*heads_by_turn[turn].rbegin(), first == 0 ? 2 : first + 4);
  }
}

}  // namespace
}  // namespace oneflash
