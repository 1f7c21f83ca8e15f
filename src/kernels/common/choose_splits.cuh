// Split-KV for a batch whose lengths only the device knows: how long may a work item be?
//
// Each lane tries one limit, and estimates the time of the whole batch under it. Times are counted
// in steps, each one block of keys. Sequences above the best limit are split until they are below.
#pragma once

#include "kernels/common/grid.cuh"

namespace oneflash::common {

template <typename Shared>
class SplitChooser {
 public:
  OF_DEVICE static SequenceLoad load_of(const PrepareParams& params, const Window& window,
                                        const Sequence& sequence) {
    const int32_t queries = sequence.queries.length;
    if (queries == 0) return {};
    const Schedule& schedule = params.sides[0].schedule;
    const Band band{window, queries, sequence.keys.length};
    const auto blocks = [&](Range rows) {
      const auto keys = static_cast<float>(band.seen_by_any<false>(rows).size());
      return round_up_float(keys * ptx::reciprocal(params.costs.block_keys));
    };
    const float first = blocks({0, min_of(schedule.tile_rows, queries)});
    const float last = blocks({max_of(queries - schedule.tile_rows, 0), queries});
    return {queries,
            static_cast<float>(ceil_div<uint32_t>(queries, schedule.tile_rows)) *
                static_cast<float>(schedule.heads),
            0.5F * (first + last), ptx::max(first, last)};
  }

  // The whole thread block takes part, once `shared.loads` are known. Returns the most steps that
  // an item should have.
  OF_DEVICE static float longest_item(const PrepareParams& params, Shared& shared) {
    const int32_t batch = params.problem.batch;
    float longest = 1;
    float work = 0;
    OF_NO_UNROLL
    for (int32_t index = tile::lane(); index < batch; index += 32) {
      longest = ptx::max(longest, shared.loads[index].longest);
      work += shared.loads[index].items * shared.loads[index].mean;
    }
    for (int distance = 16; distance > 0; distance /= 2) {
      longest = ptx::max(longest, ptx::shuffle_xor(longest, distance));
    }
    const float share = sum_lanes(work) * ptx::reciprocal(params.costs.slots);
    if (longest <= 0.75F * share) return longest;  // short items fill the gaps of long ones
    const float limit = limit_to_try(longest, share);

    SplitTotals own{};
    OF_NO_UNROLL
    for (int32_t index = ptx::thread_index() / 32; index < batch; index += kThreads / 32) {
      add(own, params.costs, shared.loads[index], limit);
    }
    shared.totals[ptx::thread_index() / 32][tile::lane()] = own;
    ptx::sync_block();
    return best_of_lanes(time_of(params, shared, limit), limit);
  }

  // Every caller must get the same, so the rounding is not left to the compiler.
  OF_DEVICE static float splits_of(const SequenceLoad& load, float limit) {
    return ptx::max(round_up_float(ptx::fma(load.longest, ptx::reciprocal(limit), -0.001F)), 1.0F);
  }

 private:
  OF_DEVICE static float round_up_float(float value) {
    const auto whole = static_cast<float>(static_cast<int32_t>(value));
    return whole < value ? whole + 1.0F : whole;
  }

  // Half of the lanes cut the longest sequence into equal parts, lane 0 into one. The others try
  // from a half to twice a thread block's share of the work.
  OF_DEVICE static float limit_to_try(float longest, float share) {
    const auto lane = static_cast<float>(tile::lane());
    const float limit =
        lane < 16 ? longest * ptx::reciprocal(lane + 1) : share * 0.1F * (lane - 11);
    return round_up_float(ptx::max(limit - 0.001F, longest / SplitKv::kMostSplits));
  }

  OF_DEVICE static void add(SplitTotals& totals, const SplitCosts& costs, const SequenceLoad& load,
                            float limit) {
    const float splits = splits_of(load, limit);
    const float items = load.items * splits;
    const float time = items * costs.tile + load.items * load.mean;
    const bool is_long = 2.0F * load.longest > limit * splits;
    totals.time += time;
    totals.long_items += is_long ? items : 0.0F;
    totals.long_time += is_long ? time : 0.0F;
    totals.partials += splits > 1.0F ? items : 0.0F;
  }

  // The long items run in whole rounds, and the short ones fill the gaps.
  OF_DEVICE static float time_of(const PrepareParams& params, const Shared& shared, float limit) {
    SplitTotals all{};
    for (const auto& of_warp : shared.totals) {
      const SplitTotals& part = of_warp[tile::lane()];
      all = {all.time + part.time, all.long_items + part.long_items, all.long_time + part.long_time,
             all.partials + part.partials};
    }
    if (all.partials > static_cast<float>(params.sides[0].schedule.split_kv.capacity)) {
      return kInfinity;
    }
    const SplitCosts& costs = params.costs;
    const float per_slot = ptx::reciprocal(costs.slots);
    const float rounds = round_up_float(all.long_items * per_slot - 0.0001F);
    const float long_time =
        rounds * all.long_time * ptx::reciprocal(ptx::max(all.long_items, 1.0F));
    const float busiest = ptx::max(ptx::max(long_time, limit + costs.tile), all.time * per_slot);
    return busiest + all.partials * costs.partial + (all.partials > 0 ? costs.combine : 0.0F);
  }

  // Of two that take equally long, the higher limit.
  OF_DEVICE static float best_of_lanes(float time, float limit) {
    for (int distance = 16; distance > 0; distance /= 2) {
      const float other_time = ptx::shuffle_xor(time, distance);
      const float other_limit = ptx::shuffle_xor(limit, distance);
      if (other_time < time || (other_time == time && other_limit > limit)) {
        time = other_time;
        limit = other_limit;
      }
    }
    return limit;
  }
};

}  // namespace oneflash::common
