// Split-KV's combine for the tiled forward kernels: merges the partial results of each tile that
// was split, in a fixed order. A quad takes 64 columns of one row, as it did in the kernel before.
// Where the grid has threads to spare, up to eight quads share the splits of those.
#pragma once

#include "kernels/attention/partial_row.cuh"
#include "kernels/common/grid.cuh"

namespace oneflash::common {

template <KernelSpec kSpec>
struct Combine {
  using Layout = CombineLayout<kSpec>;
  using Params = CombineParams;

  // The schedule and the lengths are older than the kernel before, so the wait can come after them.
  OF_DEVICE static void run(const Params& params) {
    const Schedule& schedule = params.schedule;
    const uint32_t* const listed = schedule.split_kv.listed;
    const uint32_t entries = listed != nullptr ? listed[0] : schedule.split_kv.tiles;
    // Finding a tile takes longer than a pass over it, so a thread block keeps to one.
    const uint32_t copies = max_of(ptx::grid_size() / max_of(entries, 1U), 1U);
    for (uint32_t index = ptx::block_index(); index < entries * copies; index += ptx::grid_size()) {
      const uint32_t entry = index % entries;
      KeySplit split;
      const WorkItem item = params.dense_order.item(
          params.problem, schedule,
          listed != nullptr ? listed[1 + entry] : schedule.most_items() - entries + entry, &split);
      const uint32_t repeats =
          listed != nullptr ? schedule.times_listed(item.sequence.queries.length, split.count) : 1;
      if (item.sequence.valid()) {
        combine_tile(params, item, split,
                     static_cast<int32_t>(index / entries * repeats + entry % repeats),
                     static_cast<int32_t>(copies * repeats));
      }
    }
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
  }

 private:
  static constexpr int kPartsInFlight = CombineParams::kPartsInFlight;
  static constexpr int kFours = CombineParams::kStripColumns / 16;
  using Strip = attention::PartialColumns<kFours>;

  // Part `share` of `sharing`. Only the sequence's rows are dealt out, of which a decode has few.
  OF_DEVICE static void combine_tile(const Params& params, const WorkItem& item,
                                     const KeySplit& split, int32_t share, int32_t sharing) {
    const int32_t token_strips = params.schedule.packing.heads.value() * params.strips.value();
    const int32_t begin = max_of(-item.row, 0) * token_strips;
    const int32_t end =
        min_of(item.sequence.queries.length - item.row, params.schedule.tile_rows) * token_strips;
    int32_t ways = 1;
    int32_t pass = kThreads / 4;
    while (ways < CombineParams::kMostWays && 2 * ways < split.count &&
           2 * (end - begin) <= sharing * pass) {
      ways *= 2;
      pass /= 2;
    }
    const int32_t warp_strips = pass / (kThreads / 32);
    const int32_t own =
        ptx::thread_index() / 32 * warp_strips + (tile::lane_row() & (warp_strips - 1));
    OF_NO_UNROLL
    for (int32_t strip = begin + share * pass + own; ptx::any(strip < end);
         strip += sharing * pass) {
      combine_strip(params, item, split, min_of(strip, end - 1), strip < end, ways);
    }
  }

  // `strip` counts those of the tile's rows, without the rows that packing leaves idle.
  OF_DEVICE static void combine_strip(const Params& params, const WorkItem& item,
                                      const KeySplit& split, int32_t strip, bool exists,
                                      int32_t ways) {
    const Problem& problem = params.problem;
    const int32_t row = params.schedule.packing.row_in_use(params.strips.quotient(strip));
    const int32_t column = params.strips.remainder(strip) * CombineParams::kStripColumns;
    const int32_t room = problem.value_dim - column;
    const GqaPacking::Row place = params.schedule.packing.row(row);
    const SequenceSpan& span = item.sequence.queries;
    const int32_t token = span.start + item.row + place.token;
    const int32_t head = item.head + place.head;
    const int32_t way = tile::lane() * ways / 32;
    const int32_t row_floats = SplitKv::row_floats(params.tile_columns);
    const float* first = params.schedule.split_kv.partials +
                         (split.first_partial * params.tile_rows + row) * row_floats;
    const uint32_t stride = split.stride * params.tile_rows * row_floats;
    ptx::pdl_wait();
    Strip whole;
    OF_NO_UNROLL
    for (int32_t done = way; done < split.count; done += kPartsInFlight * ways) {
      Strip parts[kPartsInFlight + 1];
      OF_UNROLL
      for (int n = 0; n < kPartsInFlight; ++n) {
        if (done + n * ways >= split.count) continue;
        const float* part = first + (done + n * ways) * stride;
        parts[n] =
            Strip::read(part + column + 2 * tile::lane_column(), part + params.tile_columns, room);
      }
      parts[kPartsInFlight] = whole;
      whole = Strip::sum(parts);
    }
    if (ways > 1) whole = whole.sum_across_lanes(32 / ways);

    const attention::RowResult result =
        attention::finish_row(problem, head, whole.running_max, whole.row_sum);
    const float factor =
        result.factor * tile::descale_of(problem.v_descale, item.batch, head / problem.group);
    float fragment[8 * kFours] = {};
    OF_UNROLL
    for (int n = 0; n < 4 * kFours; ++n) fragment[tile::index_of(0, n)] = whole.sum_at(n);
    const bool writes = exists && way == 0;
    tile::store_row<kSpec.dtype>(problem.out.at<uint16_t>(span.entry, token, head) + column, writes,
                                 room, fragment, 0, factor);
    if (writes && column + tile::lane_column() == 0 && problem.lse.present()) {
      *problem.lse.at<float>(span.entry, token, head) = result.lse;
    }
  }
};

}  // namespace oneflash::common
