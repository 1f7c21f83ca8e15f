// Combines the partial results of the sequences that several splits shared, in a fixed order. A
// warp takes a strip of one row. The narrower the strip, the more parts it reads at once.
#pragma once

#include "kernels/common/unused_rows.cuh"
#include "kernels/decode/rows.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
struct CombineSplits {
  using Layout = CombineLayout<kSpec>;
  using Params = decode::Params;

  OF_DEVICE static void run(const Params& params) {
    if (kIsRagged && params.fills_unused_rows) {  // while the kernel before it still runs
      common::fill_unused_rows(params.problem, params.unused_rows,
                               int64_t{ptx::block_index()} * Layout::kThreads + ptx::thread_index(),
                               int64_t{ptx::grid_size()} * Layout::kThreads);
    }
    with_known_facts<kSpec>(params, [](const Params& known) { combine_strip(known); });
  }

 private:
  static constexpr bool kIsRagged = kSpec.has(Feature::kVarlenQ);

  OF_DEVICE static void combine_strip(const Params& params) {
    const Problem& problem = params.problem;
    auto index = static_cast<int32_t>(ptx::block_index() * kWarps) + ptx::thread_index() / 32;
    const auto take = [&](const Divisor& count) {
      const int32_t digit = count.remainder(index);
      index = count.quotient(index);
      return digit;
    };
    const int strip_lanes = 1 << params.strip_lanes_log2;
    const int32_t column =
        4 * (take(params.combine_strips) * strip_lanes + (tile::lane() & (strip_lanes - 1)));
    const int row = take(params.combine_rows);
    const int32_t member = take(params.split_blocks);
    ptx::pdl_launch_dependents();
    if (!is_plain(kSpec) || index >= params.combine_count) ptx::pdl_wait();
    if (index >= params.combine_count) return;
    for (Combine combine = !is_plain(kSpec) ? params.combines[index] : guess_combine(params, index);
         ;) {
      const PackGqaRows rows = PackGqaRows::of(
          params, combine.sequence, locate_rows(problem.queries, problem.batch, combine.sequence),
          combine.row, member);
      const bool wanted = (combine.splits != 0) & (row < rows.count());
      ptx::pdl_wait();
      const Combine true_combine = !is_plain(kSpec) ? combine : params.combines[index];
      const PartialRow own =
          wanted ? add_parts(params, combine, member, row, min_of(column, problem.value_dim - 4))
                 : PartialRow{};
      if (combine != true_combine) {
        combine = true_combine;
        continue;
      }
      if (!wanted) return;
      const PartialRow whole = own.sum_across_lanes(strip_lanes);
      if (tile::lane() < strip_lanes && column < problem.value_dim) rows.finish(row, column, whole);
      return;
    }
  }

  // Splits note their combines as they start, so one that is read before the wait is nearly always
  // right, and saves a trip to memory after it. Any other must still lead into the partial results.
  OF_DEVICE static Combine guess_combine(const Params& params, int32_t index) {
    ptx::begin_guessing();
    const Combine found = params.combines[index];
    const int32_t splits = clamp_to(ptx::shuffle(found.splits, 0), 0, params.splits.value());
    const int32_t sequence = ptx::shuffle(found.sequence, 0);
    return {kIsRagged ? clamp_to(sequence, 0, params.problem.batch - 1) : sequence,
            kIsRagged ? clamp_to(ptx::shuffle(found.row, 0), 0, INT32_MAX / 2) : 0,
            clamp_to(ptx::shuffle(found.first_split, 0), 0, params.splits.value() - splits),
            splits};
  }

  // The lane's share of the parts.
  OF_DEVICE static PartialRow add_parts(const Params& params, const Combine& combine,
                                        int32_t member, int row, int32_t column) {
    const int step = 32 >> params.strip_lanes_log2;
    const int32_t slot_floats = params.partial_offset(0, 1, 0, 0);
    const float* first_slot =
        params.partials + params.partial_offset(combine.first_split, 0, member, row);
    const float* sums = first_slot + column;
    const float* tails = first_slot + params.problem.value_dim;
    PartialRow total;
    OF_NO_UNROLL
    for (int32_t first = tile::lane() >> params.strip_lanes_log2; first < combine.splits;
         first += kPartsInFlight * step) {
      PartialRow parts[kPartsInFlight + 1];
      OF_UNROLL
      for (int n = 0; n < kPartsInFlight; ++n) {
        const int32_t part = first + n * step;
        if (part >= combine.splits) continue;
        const uint32_t offset = max_of(2 * part, 1) * slot_floats;
        parts[n] = PartialRow::read(sums + offset, tails + offset);
      }
      parts[kPartsInFlight] = total;
      total = PartialRow::sum(parts);
    }
    return total;
  }
};

}  // namespace oneflash::decode
