// Joins the partial results of the sequences that several teams shared, in a fixed order. A warp
// takes a strip of one row. The narrower the strip, the more parts it reads at once.
#pragma once

#include "kernels/decode/rows.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
struct JoinParts {
  using Layout = JoinLayout<kSpec>;
  using Params = decode::Params;

  OF_DEVICE static void run(const Params& params) {
    with_known_facts<kSpec>(params, [](const Params& known) { join_strip(known); });
  }

 private:
  OF_DEVICE static void join_strip(const Params& params) {
    const Problem& problem = params.problem;
    auto index = static_cast<int32_t>(ptx::block_index() * kWarps) + ptx::thread_index() / 32;
    const auto take = [&](const tile::Divisor& count) {
      const int32_t digit = count.remainder(index);
      index = count.quotient(index);
      return digit;
    };
    const int strip_lanes = 1 << params.strip_lanes_log2;
    const int32_t column =
        4 * (take(params.join_strips) * strip_lanes + (tile::lane() & (strip_lanes - 1)));
    const int row = take(params.join_rows);
    const int32_t member = take(params.team_size);
    ptx::admit_next_kernel();
    if (!is_plain(kSpec) || index >= params.join_count) ptx::await_earlier_kernels();
    if (index >= params.join_count) return;
    for (Join join = !is_plain(kSpec) ? params.joins[index] : guess_join(params, index);;) {
      const PackedRows rows = PackedRows::of(
          params, join.sequence, locate_rows(problem.queries, problem.batch, join.sequence),
          join.row, member);
      const bool wanted = (join.teams != 0) & (row < rows.count());
      ptx::await_earlier_kernels();
      const Join true_join = !is_plain(kSpec) ? join : params.joins[index];
      const PartialRow own =
          wanted ? add_parts(params, join, member, row, min_of(column, problem.value_dim - 4))
                 : PartialRow{};
      if (join != true_join) {
        join = true_join;
        continue;
      }
      if (!wanted) return;
      const PartialRow whole = own.sum_across_lanes(strip_lanes);
      if (tile::lane() < strip_lanes && column < problem.value_dim) rows.finish(row, column, whole);
      return;
    }
  }

  // Teams note their joins as they start, so one that is read before the wait is nearly always
  // right, and saves a trip to memory after it. Any other must still lead into the partial results.
  OF_DEVICE static Join guess_join(const Params& params, int32_t index) {
    ptx::begin_guessing();
    const Join found = params.joins[index];
    const int32_t teams = clamp_to(ptx::shuffle(found.teams, 0), 0, params.teams.value());
    return {ptx::shuffle(found.sequence, 0), 0,
            clamp_to(ptx::shuffle(found.first_team, 0), 0, params.teams.value() - teams), teams};
  }

  // The lane's share of the parts.
  OF_DEVICE static PartialRow add_parts(const Params& params, const Join& join, int32_t member,
                                        int row, int32_t column) {
    const int step = 32 >> params.strip_lanes_log2;
    const int32_t slot_floats = params.partial_offset(0, 1, 0, 0);
    const float* first_slot =
        params.partials + params.partial_offset(join.first_team, 0, member, row);
    const float* sums = first_slot + column;
    const float* tails = first_slot + params.problem.value_dim;
    PartialRow total;
    OF_NO_UNROLL
    for (int32_t first = tile::lane() >> params.strip_lanes_log2; first < join.teams;
         first += kPartsInFlight * step) {
      PartialRow parts[kPartsInFlight + 1];
      OF_UNROLL
      for (int n = 0; n < kPartsInFlight; ++n) {
        const int32_t part = first + n * step;
        if (part >= join.teams) continue;
        const uint32_t offset = max_of(2 * part, 1) * slot_floats;
        const auto tail = *reinterpret_cast<const tile::Words2*>(tails + offset);
        parts[n] = {*reinterpret_cast<const tile::Floats4*>(sums + offset),
                    ptx::float_of(tail.word[0]), ptx::float_of(tail.word[1])};
      }
      parts[kPartsInFlight] = total;
      total = PartialRow::sum(parts);
    }
    return total;
  }
};

}  // namespace oneflash::decode
