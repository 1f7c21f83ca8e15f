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
    ptx::await_earlier_kernels();
    ptx::admit_next_kernel();
    const Join join = params.joins[index];
    if (join.teams == 0) return;
    const PackedRows rows = PackedRows::of(
        params, join.sequence, locate_rows(problem.queries, problem.batch, join.sequence), join.row,
        member);
    if (row >= rows.count()) return;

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
    PartialRow whole = own;
    OF_UNROLL
    for (int other = 1; other < kJoinWarps; ++other) {
      whole.add({reinterpret_cast<const tile::Floats4*>(shared.sums[other])[tile::lane()],
                 shared.references[other], shared.weights[other]});
    }
    rows.write(row, column, whole.sums,
               rows.finish(row, whole.reference, whole.weight, column == 0));
  }

 private:
  static constexpr int kJoinWarps = Layout::kThreads / 32;

  OF_DEVICE static PartialRow add_parts(const Params& params, const Join& join, int32_t member,
                                        int row, int32_t column, int warp) {
    constexpr int kInFlight = 5;
    PartialRow total;
    for (int32_t first = warp; first < join.teams; first += kInFlight * kJoinWarps) {
      PartialRow parts[kInFlight];
      OF_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const int32_t part = first + n * kJoinWarps;
        if (part >= join.teams) continue;
        const float* stored =
            params.partials +
            params.partial_offset(join.first_team + part, part == 0 ? 1 : 0, member, row);
        const float* tail = stored + params.problem.value_dim;
        parts[n] = {*reinterpret_cast<const tile::Floats4*>(stored + column), tail[0], tail[1]};
      }
      OF_UNROLL
      for (int n = 0; n < kInFlight; ++n) total.add(parts[n]);
    }
    return total;
  }
};

}  // namespace oneflash::decode
