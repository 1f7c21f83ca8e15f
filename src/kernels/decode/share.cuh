// Cuts the batch's keys into equal shares, from lengths that only the device knows.
//
// Work is laid out on a line: for each sequence and each group of its rows, a fixed charge for
// starting, then one unit for each block of keys. Every thread block measures the line for itself.
#pragma once

#include "core/visibility.h"
#include "kernels/decode/layout.h"
#include "kernels/tile/fragment.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
class Share {
 public:
  // Calls `visit(piece)` for each piece of the team, after the wait for earlier kernels. The whole
  // thread block takes part. One thread of the team `leads`.
  template <typename Visit>
  OF_DEVICE static void for_each_piece(const Params& params, int32_t team, bool leads,
                                       Visit visit) {
    Span span{team, 0, 0, INT32_MAX};
    if (params.splits) span = find_span<true>(params, team);
    ptx::await_earlier_kernels();
    ptx::admit_next_kernel();
    if (leads && params.splits && !params.joins_by_sequence) params.joins[team] = {};
    const uint32_t first_sequence = span.sequence;
    for (uint32_t index = first_sequence;
         index < static_cast<uint32_t>(params.problem.batch) && span.position < span.end;
         index += params.splits ? 1 : params.teams.value()) {
      const auto batch = static_cast<int32_t>(index);
      const Work work =
          params.splits && index == first_sequence ? shared().start_work : measure(params, batch);
      const int32_t groups = kSpec.options ? work.groups : 1;
      for (int32_t group = 0; group < groups && span.position < span.end; ++group) {
        const Piece piece = cut(span, batch, work, group * params.team_rows());
        if (params.splits) span.position += kCharge + work.blocks.size();
        if (!piece.blocks.empty()) visit(piece);
      }
    }
  }

  // The same for the first piece alone, if it is quickly found, and without the wait. The lengths
  // may be changing, but each is read by one thread, so that all threads get the same piece.
  template <typename Visit>
  OF_DEVICE static void guess_first_piece(const Params& params, int32_t team, Visit visit) {
    const Span span = find_span<false>(params, team);
    if (span.sequence < params.problem.batch) {
      const Piece piece = cut(span, span.sequence, shared().start_work, 0);
      if (!piece.blocks.empty()) visit(piece);
    }
    ptx::sync_block();  // the next search overwrites this one's result
  }

 private:
  using L = Layout<kSpec>;
  using Position = typename L::Position;

  static constexpr Position kLeastShare = 2;

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename L::Shared>(); }

  // Where queries are ragged, another kernel fills in the rows of an invalid sequence.
  OF_DEVICE static Work measure(const Params& params, int32_t batch) {
    const Problem& problem = params.problem;
    Work work{locate(problem, batch), {0, 0}, {0, 1}, 1};
    const int32_t queries = work.sequence.queries.length;
    if (problem.queries.packed() || problem.queries.used.present()) {
      work.groups =
          work.sequence.valid() ? ceil_div(queries * problem.group, params.team_rows()) : 0;
    }
    if (work.sequence.valid() && queries != 0) {
      work.keys =
          Band{problem.window, queries, work.sequence.keys.length}.seen_by_any<false>({0, queries});
    }
    if (!work.keys.empty()) work.blocks = blocks_touching(work.keys, L::kBlockKeys);
    return work;
  }

  // A team's part of the line, and a sequence in or shortly before which it starts.
  struct Span {
    int32_t sequence;
    Position position;  // of that sequence
    Position begin;
    Position end;
  };

  // The span's part of the work that starts at its position. It may have no blocks.
  OF_DEVICE static Piece cut(const Span& span, int32_t batch, const Work& work, int32_t row) {
    const Position first = span.position + kCharge;
    const Position size = work.blocks.size();
    const auto earlier_blocks =
        static_cast<int32_t>(clamp_to<Position>(span.begin - first, 0, size));
    const auto later_blocks =
        static_cast<int32_t>(clamp_to<Position>(first + size - span.end, 0, size));
    return {batch,
            work.sequence,
            row,
            work.keys,
            {work.blocks.begin + earlier_blocks, work.blocks.end - later_blocks},
            earlier_blocks != 0,
            later_blocks,
            static_cast<int32_t>(min_of<Position>(span.end - span.begin, INT32_MAX))};
  }

  // Also leaves that sequence's work in shared memory.
  template <bool kAwaits>
  OF_DEVICE static Span find_span(const Params& params, int32_t team) {
    const int32_t batch = params.problem.batch;
    const int thread = ptx::thread_index();
    const int32_t each = ceil_div<uint32_t>(batch, L::kThreads);
    const Range mine{min_of(thread * each, batch), min_of((thread + 1) * each, batch)};
    Position cost = 0;
    Work work{};
    OF_NO_UNROLL
    for (int32_t index = mine.end - 1; index >= mine.begin; --index) {
      if (kAwaits) ptx::await_earlier_kernels();  // here, after the loop's set-up
      work = measure(params, index);
      cost += Position{work.groups} * (kCharge + work.blocks.size());
    }
    Position through = cost;
    OF_NO_UNROLL
    for (int distance = 1; distance < min_of(batch, 32); distance *= 2) {
      const Position earlier = ptx::shuffle(through, max_of(tile::lane() - distance, 0));
      if (tile::lane() >= distance) through += earlier;
    }
    if (tile::lane() == min_of(batch, 32) - 1) shared().warp_costs[thread / 32] = through;
    if (thread == 0) shared().start_sequence = batch;
    ptx::sync_block();

    Position total = 0;
    Position position = through - cost;
    OF_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == thread / 32) position += total;
      total += shared().warp_costs[warp];
    }
    // Every team pays the first charge anyway, so that one is left off the line.
    const Position last = max_of<Position>(total - kCharge - 1, 0);
    const Position quotient = last <= INT32_MAX ? params.teams.quotient(static_cast<int32_t>(last))
                                                : last / params.teams.value();
    const Position size = max_of<Position>(quotient + 1, kLeastShare);
    const Position begin = kCharge + team * size;
    if (position <= begin && begin < position + cost) {
      shared().start_sequence = mine.begin;
      shared().start_position = position;
      shared().start_work = work;
    }
    ptx::sync_block();
    const int32_t sequence = shared().start_sequence;
    return {sequence, sequence < batch ? shared().start_position : 0, begin, begin + size};
  }
};

}  // namespace oneflash::decode
