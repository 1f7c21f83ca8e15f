// Split-KV's combine for the tiled forward kernels: merges the partial results of each tile that
// was split, in a fixed order. A thread takes four columns of one row.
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
    const int32_t fours = params.fours.value();
    const uint32_t passes = ceil_div(params.tile_rows * fours, kThreads);
    for (uint32_t index = ptx::block_index(); index < tiles * passes; index += ptx::grid_size()) {
      const uint32_t tile = index % tiles;
      const auto four = static_cast<int32_t>(index / tiles * kThreads) + ptx::thread_index();
      KeySplit split;
      const WorkItem item =
          work_item(params.problem, schedule,
                    split_kv.listed != nullptr ? split_kv.listed[1 + tile]
                                               : schedule.most_items() - tiles + tile,
                    &split);
      combine_four(params, item, split, params.fours.quotient(four), params.fours.remainder(four));
    }
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
  }

 private:
  static constexpr int kPartsInFlight = 8;

  OF_DEVICE static void combine_four(const Params& params, const WorkItem& item,
                                     const KeySplit& split, int32_t row, int32_t four) {
    const Problem& problem = params.problem;
    const GqaPacking::Row place = params.schedule.packing.row(row);
    const SequenceSpan& span = item.sequence.queries;
    const int32_t query = item.row + place.token;
    const int32_t column = four / 4 * 16 + four % 4 * 2;  // and the next, and the two 8 further on
    if (row >= params.tile_rows || !place.exists || !item.sequence.valid() ||
        !Range{0, span.length}.contains(query) || column >= problem.value_dim) {
      return;
    }
    const int32_t row_floats = SplitKv::row_floats(4 * params.fours.value());
    const float* first = params.schedule.split_kv.partials +
                         (split.first_partial * params.tile_rows + row) * row_floats;
    const uint32_t stride = split.stride * params.tile_rows * row_floats;
    ptx::pdl_wait();
    attention::PartialRow whole;
    OF_NO_UNROLL
    for (int32_t done = 0; done < split.count; done += kPartsInFlight) {
      attention::PartialRow parts[kPartsInFlight + 1];
      OF_UNROLL
      for (int n = 0; n < kPartsInFlight; ++n) {
        if (done + n >= split.count) continue;
        const float* part = first + (done + n) * stride;
        parts[n] = attention::PartialRow::read(part + 4 * four, part + 4 * params.fours.value());
      }
      parts[kPartsInFlight] = whole;
      whole = attention::PartialRow::sum(parts);
    }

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
