// Split-KV's combine for the tiled forward kernels: merges the partial results of each tile that
// was split, in a fixed order. A thread takes four columns of one row. Where the grid has
// threads to spare, up to eight lanes share the splits of those.
#pragma once

#include "kernels/attention/partial_row.cuh"
#include "kernels/common/grid.cuh"

namespace oneflash::common {

template <KernelSpec kSpec>
struct Combine {
  using Layout = PlainLayout<kSpec>;
  using Params = CombineParams;

  // The schedule and the lengths are older than the kernel before, so the wait can come after them.
  OF_DEVICE static void run(const Params& params) {
    const Schedule& schedule = params.schedule;
    const SplitKv& split_kv = schedule.split_kv;
    const uint32_t tiles = split_kv.listed != nullptr ? split_kv.listed[0] : split_kv.tiles;
    const auto passes_with = [&](int32_t ways) -> uint32_t {
      return ceil_div(params.tile_rows * params.fours.value() * ways, kThreads);
    };
    int32_t ways = 1;
    while (ways < CombineParams::kMostWays && tiles * passes_with(2 * ways) <= ptx::grid_size()) {
      ways *= 2;
    }
    const int32_t period = 32 / ways;
    const int32_t own = ptx::thread_index() / 32 * period + tile::lane() % period;
    // Finding a tile takes longer than a pass over it, so a thread block keeps to one.
    const uint32_t passes = passes_with(ways);
    const uint32_t sharing = clamp_to<uint32_t>(ptx::grid_size() / max_of(tiles, 1U), 1, passes);
    for (uint32_t index = ptx::block_index(); index < tiles * sharing; index += ptx::grid_size()) {
      const uint32_t tile = index % tiles;
      KeySplit split;
      const WorkItem item =
          work_item<true>(params.problem, schedule,
                          split_kv.listed != nullptr ? split_kv.listed[1 + tile]
                                                     : schedule.most_items() - tiles + tile,
                          &split);
      OF_NO_UNROLL
      for (uint32_t pass = index / tiles; pass < passes; pass += sharing) {
        const auto four = static_cast<int32_t>(pass) * (kThreads / ways) + own;
        combine_four(params, item, split, params.fours.quotient(four), params.fours.remainder(four),
                     ways);
      }
    }
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
  }

 private:
  static constexpr int kPartsInFlight = CombineParams::kPartsInFlight;

  OF_DEVICE static void combine_four(const Params& params, const WorkItem& item,
                                     const KeySplit& split, int32_t row, int32_t four,
                                     int32_t ways) {
    const Problem& problem = params.problem;
    const GqaPacking::Row place = params.schedule.packing.row(row);
    const SequenceSpan& span = item.sequence.queries;
    const int32_t query = item.row + place.token;
    const int32_t column = four / 4 * 16 + four % 4 * 2;  // and the next, and the two 8 further on
    const bool exists = row < params.tile_rows && place.exists && item.sequence.valid() &&
                        Range{0, span.length}.contains(query) && column < problem.value_dim;
    if (!ptx::any(exists)) return;
    const int32_t way = tile::lane() * ways / 32;
    const int32_t row_floats = SplitKv::row_floats(4 * params.fours.value());
    const float* first = params.schedule.split_kv.partials +
                         (split.first_partial * params.tile_rows + row) * row_floats;
    const uint32_t stride = split.stride * params.tile_rows * row_floats;
    ptx::pdl_wait();
    attention::PartialRow whole;
    OF_NO_UNROLL
    for (int32_t done = way; exists && done < split.count; done += kPartsInFlight * ways) {
      attention::PartialRow parts[kPartsInFlight + 1];
      OF_UNROLL
      for (int n = 0; n < kPartsInFlight; ++n) {
        if (done + n * ways >= split.count) continue;
        const float* part = first + (done + n * ways) * stride;
        parts[n] = attention::PartialRow::read(part + 4 * four, part + 4 * params.fours.value());
      }
      parts[kPartsInFlight] = whole;
      whole = attention::PartialRow::sum(parts);
    }
    if (ways > 1) whole = whole.sum_across_lanes(32 / ways);
    if (!exists || way != 0) return;

    const int32_t head = item.head + place.head;
    const attention::RowResult result =
        attention::finish_row(problem, head, whole.running_max, whole.row_sum);
    const float factor =
        result.factor * tile::descale_of(problem.v_descale, item.batch, head / problem.group);
    auto* out = problem.out.at<uint16_t>(span.entry, span.start + query, head) + column;
    OF_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      if (column + 8 * pair >= problem.value_dim) continue;
      const float* sums = whole.sums.value + 2 * pair;
      *reinterpret_cast<uint32_t*>(out + 8 * pair) =
          tile::pack_pair<kSpec.dtype>(sums[0] * factor, sums[1] * factor);
    }
    if (four == 0 && problem.lse.present()) {
      *problem.lse.at<float>(span.entry, span.start + query, head) = result.lse;
    }
  }
};

}  // namespace oneflash::common
