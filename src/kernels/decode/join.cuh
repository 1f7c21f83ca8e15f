// Joins the partial results of the sequences that several teams shared, in a fixed order. A thread
// block takes 128 columns of one row, and deals its parts out among the warps.
#pragma once

#include "kernels/decode/rows.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
struct JoinParts {
  using Layout = JoinLayout<kSpec>;
  using Params = decode::Params;

  OF_DEVICE static void run(const Params& params) {
    const Problem& problem = params.problem;
    uint32_t index = ptx::block_index();
    const auto take = [&](uint32_t count) {
      const auto digit = static_cast<int32_t>(index % count);
      index /= count;
      return digit;
    };
    const int32_t column = take(params.join_strips()) * Params::kStripColumns + 4 * tile::lane();
    const int row = take(params.join_rows);
    const int32_t member = take(params.team_size());
    ptx::admit_next_kernel();
    // Where each sequence has a join of its own, the row's place is worked out before the wait.
    Join join{static_cast<int32_t>(index), 0, 0, 0};
    if (!params.joins_by_sequence && !await_join(params, index, join)) return;
    const PackedRows rows = PackedRows::of(
        params, join.sequence, locate_rows(problem.queries, problem.batch, join.sequence), join.row,
        member);
    if (row >= rows.count()) return;
    const RowTarget target = rows.target(row, column);
    if (params.joins_by_sequence && !await_join(params, index, join)) return;

    const int warp = ptx::thread_index() / 32;
    auto& shared = ptx::shared_memory<typename Layout::Shared>();
    const PartialRow own =
        add_parts(params, join, member, row, min_of(column, problem.value_dim - 4), warp);
    reinterpret_cast<tile::Floats4*>(shared.sums[warp])[tile::lane()] = own.sums;
    if (tile::lane() == 0) {
      shared.references[warp] = own.reference;
      shared.weights[warp] = own.weight;
    }
    ptx::sync_block();
    if (warp != 0 || column >= problem.value_dim) return;
    PartialRow parts[kJoinWarps];
    OF_UNROLL
    for (int n = 0; n < kJoinWarps; ++n) {
      parts[n] = {reinterpret_cast<const tile::Floats4*>(shared.sums[n])[tile::lane()],
                  shared.references[n], shared.weights[n]};
    }
    target.write(problem, PartialRow::sum(parts));
  }

 private:
  static constexpr int kJoinWarps = Layout::kThreads / 32;

  // Returns false if there is nothing to join.
  OF_DEVICE static bool await_join(const Params& params, uint32_t index, Join& join) {
    ptx::await_earlier_kernels();
    join = params.joins[index];
    return join.teams != 0;
  }

  OF_DEVICE static PartialRow add_parts(const Params& params, const Join& join, int32_t member,
                                        int row, int32_t column, int warp) {
    constexpr int kInFlight = 5;
    const int64_t slot_floats = params.partial_offset(0, 1, 0, 0);
    const float* first_slot =
        params.partials + params.partial_offset(join.first_team, 0, member, row);
    PartialRow total;
    OF_NO_UNROLL
    for (int32_t first = warp; first < join.teams; first += kInFlight * kJoinWarps) {
      PartialRow parts[kInFlight + 1];
      OF_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const int32_t part = first + n * kJoinWarps;
        if (part >= join.teams) continue;
        const float* stored = first_slot + max_of(2 * part, 1) * slot_floats;
        const float* tail = stored + params.problem.value_dim;
        parts[n] = {*reinterpret_cast<const tile::Floats4*>(stored + column), tail[0], tail[1]};
      }
      parts[kInFlight] = total;
      total = PartialRow::sum(parts);
    }
    return total;
  }
};

}  // namespace oneflash::decode
