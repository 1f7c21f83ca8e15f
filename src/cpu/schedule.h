// Shares a call out among threads.
//
// A unit is one key head of one sequence, with all the query heads that read it; or with indices,
// one key head of one query. Its lanes are its
// (query, head) pairs, heads innermost, and its tasks are blocks of lanes, the longest first. A
// worker keeps to one unit, whose keys so stay in its cache. When no unit is left to open, it joins
// the one with the most tasks to go. At most one unit a thread is open, which bounds their memory.
#pragma once

#include <cmath>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/key_list.h"
#include "cpu/interrupt.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace oneflash::cpu {

constexpr Range overlap(Range a, Range b) {
  return {max_of(a.begin, b.begin), min_of(a.end, b.end)};
}

struct Unit {
  int32_t batch;
  int32_t kv_head;
  int32_t group;
  Sequence sequence;
  Band band;

  // With indices, `sequence` is cut down to one query, and the keys of `band` are the positions in
  // its list.
  std::optional<KeyList> list;
  int32_t first_query = 0;
  int32_t shift;  // see Band

  static int64_t count_in(const Problem& problem) {
    const bool by_queries = problem.indices.present() && problem.batch != 0;
    return problem.kv_heads * (by_queries ? tokens_in(problem) : problem.batch);
  }

  Unit(const Problem& problem, int64_t index)
      : batch(batch_of(problem, index)),
        kv_head(static_cast<int32_t>(problem.indices.present() ? index / tokens_in(problem)
                                                               : index % problem.kv_heads)),
        group(problem.group),
        sequence(locate(problem, batch)),
        band{problem.window, sequence.queries.length, sequence.keys.length},
        shift(band.shift()) {
    if (!problem.indices.present()) return;
    first_query = static_cast<int32_t>(index % problem.queries.rows) - sequence.queries.start;
    const bool exists = Range{0, band.queries}.contains(first_query);
    list = exists ? KeyList::of(problem, sequence, first_query, kv_head) : KeyList{};
    band = {{}, exists ? 1 : 0, list->count};
    sequence.queries.start += first_query;
    sequence.queries.length = band.queries;
  }

  // KeyList::kSkipped if there is none.
  int32_t key_at(int32_t position) const { return list ? list->key_at(position) : position; }

  int64_t lanes() const { return int64_t{band.queries} * group; }

  // The keys that some of `count` lanes see.
  Range keys_seen(int64_t first_lane, int64_t count) const {
    if (count == 0) return {0, 0};
    return band.seen_by_any<false>({static_cast<int32_t>(first_lane / group),
                                    static_cast<int32_t>((first_lane + count - 1) / group + 1)});
  }

  Range keys_seen() const { return keys_seen(0, lanes()); }

 private:
  static int64_t tokens_in(const Problem& problem) {
    return int64_t{problem.queries.entries} * problem.queries.rows;
  }

  static int32_t batch_of(const Problem& problem, int64_t index) {
    if (!problem.indices.present()) return static_cast<int32_t>(index / problem.kv_heads);
    const RowLayout& layout = problem.queries;
    return sequence_at(layout, problem.batch,
                       static_cast<int32_t>(index / layout.rows % layout.entries),
                       static_cast<int32_t>(index % layout.rows));
  }
};

// The lanes of one task.
struct LaneBlock {
  int64_t first;
  int32_t count;

  // Blocks count from the unit's end, where a causal mask leaves the most work.
  static LaneBlock of(const Unit& unit, int32_t size, int64_t index) {
    const auto blocks = max_of<int64_t>(ceil_div<int64_t>(unit.lanes(), size), 1);
    const int64_t first = (blocks - 1 - index) * size;
    return {first, static_cast<int32_t>(min_of<int64_t>(size, unit.lanes() - first))};
  }
};

// About how many multiply-adds a forward pass takes, or as many as would take as long.
inline double estimate_work(const Problem& problem) {
  constexpr double kLeastLanes = 16;  // what reading a key costs
  if (problem.indices.present()) {
    return static_cast<double>(Unit::count_in(problem)) *
           max_of<double>(problem.group, kLeastLanes) * problem.index_count *
           (problem.head_dim + problem.value_dim);
  }
  double pairs = 0;
  for (int32_t batch = 0; batch < problem.batch; ++batch) {
    const Unit unit(problem, int64_t{batch} * problem.kv_heads);
    pairs += max_of(static_cast<double>(unit.lanes()), kLeastLanes) *
             max_of(unit.keys_seen().size(), kGranule);
  }
  return pairs * problem.kv_heads * (problem.head_dim + problem.value_dim);
}

// The lanes in a task: many, to repay packing its keys, but few enough that their `floats_a_lane`
// stay in cache and that the threads end together.
inline int32_t choose_block_lanes(const Problem& problem, int32_t floats_a_lane, int32_t threads) {
  constexpr int32_t kMostLanes = 16 * kLanes;
  // The last doubling pays only within L2. The others pay even from the next cache.
  const auto cache_floats = [](int32_t lanes) { return (lanes == kMostLanes ? 160 : 640) * 1024; };
  // Packing costs about as much as 32 more lanes. A thread idles for about a task, since those that
  // share a core are slower than the rest. The sum of the two is least at sqrt(32 * share), and
  // this bound picks the nearest power of two.
  const double share =
      1.0 * problem.queries.entries * problem.queries.rows * problem.heads / threads;
  const double balanced = threads == 1 ? kMostLanes : std::min(std::sqrt(64 * share), share / 2);
  const int64_t most_in_unit =
      int64_t{problem.indices.present() ? 1 : problem.queries.longest} * problem.group;
  int32_t lanes = kMostLanes;
  while (lanes > kLanes && (lanes * floats_a_lane > cache_floats(lanes) ||
                            lanes / 2 >= most_in_unit || lanes > balanced)) {
    lanes /= 2;
  }
  return lanes;
}

// `Work` is a Unit with the state that its tasks share, and a Counter, `tasks`.
template <typename Work>
class Schedule {
 public:
  Schedule(const Problem& problem, int32_t block_lanes)
      : problem_(problem), block_lanes_(block_lanes) {}

  // Calls run(work, task) until the call has no task left or is interrupted. A unit's tasks begin
  // in order.
  template <typename Run>
  void drain(Interrupt& interrupt, const Run& run) {
    while (const std::shared_ptr<Work> work = next_unit()) {
      for (int64_t task = 0; !interrupt.poll() && work->tasks.next(task);) run(*work, task);
      if (interrupt.happened()) return;
    }
  }

 private:
  std::shared_ptr<Work> next_unit() {
    const std::lock_guard lock(mutex_);
    std::erase_if(open_, [](const auto& work) { return work->tasks.remaining() == 0; });
    if (opened_ < Unit::count_in(problem_)) {
      return open_.emplace_back(std::make_shared<Work>(problem_, opened_++, block_lanes_));
    }
    std::shared_ptr<Work> busiest;
    for (const std::shared_ptr<Work>& work : open_) {
      if (!busiest || work->tasks.remaining() > busiest->tasks.remaining()) busiest = work;
    }
    return busiest;
  }

  const Problem& problem_;
  int32_t block_lanes_;
  std::mutex mutex_;
  int64_t opened_ = 0;
  std::vector<std::shared_ptr<Work>> open_;
};

}  // namespace oneflash::cpu
