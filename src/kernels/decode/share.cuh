// Cuts the batch's keys into equal shares, from lengths that only the device knows.
//
// Work is laid out on a line: for each sequence and each group of its rows, a fixed charge for
// starting, then one unit for each block of keys. Every thread block measures the line for itself.
#pragma once

#include "core/visibility.h"
#include "kernels/decode/layout.h"
#include "kernels/tile/fragment.cuh"

namespace oneflash::decode {

// Some blocks of one sequence's keys, for some of its rows.
struct Piece {
  int32_t batch;
  Sequence sequence;
  int32_t row;  // the team's first
  Range keys;   // those that any query sees
  Range blocks;
  int slot;  // of the partial result; -1 if the piece has all the keys
};

template <KernelSpec kSpec>
class Share {
 public:
  using L = Layout<kSpec>;

  // Calls `visit(piece)` for each piece of the team. The whole thread block
  // takes part. The thread that `leads` notes what must be joined.
  template <typename Visit>
  OF_DEVICE static void for_each_piece(const Params& params, int32_t team, bool leads,
                                       Visit visit) {
    const Problem& problem = params.problem;
    Span span{team, 0, 0, INT64_MAX, 1};
    if (params.splits) span = find_span(params, team, leads);
    for (int64_t batch = span.sequence; batch < problem.batch && span.position < span.end;
         batch += params.splits ? 1 : params.teams) {
      const Work work =
          params.splits && batch == span.sequence
              ? shared().start_work
              : measure(problem, params.row_tiles * kRows, static_cast<int32_t>(batch));
      for (int32_t group = 0; group < work.groups && span.position < span.end; ++group) {
        const int64_t first = span.position + kCharge;
        const int64_t last = first + work.blocks.size();
        span.position = last;
        const int64_t begin = max_of(first, span.begin);
        const int64_t end = min_of(last, span.end);
        if (end <= begin) continue;
        const Piece piece{static_cast<int32_t>(batch),
                          work.sequence,
                          group * params.row_tiles * kRows,
                          work.keys,
                          {work.blocks.begin + static_cast<int32_t>(begin - first),
                           work.blocks.begin + static_cast<int32_t>(end - first)},
                          begin != first ? 0
                          : end != last  ? 1
                                         : -1};
        visit(piece);
        if (params.splits && leads && begin == first && (end != last || params.joins_by_sequence)) {
          const auto teams = static_cast<int32_t>((last - 1 - kCharge) / span.size - team + 1);
          params.joins[params.joins_by_sequence ? batch : team] = {piece.batch, piece.row, team,
                                                                   end != last ? teams : 0};
        }
      }
    }
  }

 private:
  static constexpr int64_t kCharge = 2;
  static constexpr int64_t kLeastShare = 2;

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename L::Shared>(); }

  // Where queries are ragged, another kernel fills in the rows of an invalid sequence.
  OF_DEVICE static Work measure(const Problem& problem, int32_t team_rows, int32_t batch) {
    Work work{locate(problem, batch), {0, 0}, {0, 1}, 0};
    const int32_t queries = work.sequence.queries.length;
    const bool ragged = problem.queries.packed() || problem.queries.used.present();
    if (queries == 0 || (ragged && !work.sequence.valid())) return work;
    const int32_t rows = queries * problem.group;
    work.groups = OF_RARELY(rows > team_rows) ? ceil_div(rows, team_rows) : 1;
    if (work.sequence.valid()) {
      work.keys =
          Band{problem.window, queries, work.sequence.keys.length}.seen_by_any<false>({0, queries});
    }
    if (!work.keys.empty()) work.blocks = blocks_touching(work.keys, L::kBlockKeys);
    return work;
  }

  // Memory stands idle until this is known. So the usual call gets a copy of the code in which the
  // compiler can see what is absent, and which has a third of the instructions.
  OF_DEVICE static Work work_of(const Params& params, int32_t batch) {
    if (OF_RARELY(!params.is_usual)) {
      return measure(params.problem, params.row_tiles * kRows, batch);
    }
    Problem usual = params.problem;
    drop_rare_indices(usual);
    return measure(usual, params.row_tiles * kRows, batch);
  }

  OF_DEVICE static int64_t cost_of(const Work& work) {
    return work.groups * (kCharge + work.blocks.size());
  }

  // A team's part of the line, and a sequence in or shortly before which it starts.
  struct Span {
    int32_t sequence;
    int64_t position;  // of that sequence
    int64_t begin;
    int64_t end;
    int64_t size;
  };

  // Also leaves that sequence's work in shared memory.
  OF_DEVICE static Span find_span(const Params& params, int32_t team, bool leads) {
    const int32_t batch = params.problem.batch;
    const int thread = ptx::thread_index();
    if (leads && !params.joins_by_sequence) params.joins[team] = {};
    const int32_t each = ceil_div(batch, L::kThreads);
    const Range mine{min_of(thread * each, batch), min_of((thread + 1) * each, batch)};
    int64_t cost = 0;
    Work work{};
    OF_NO_UNROLL
    for (int32_t index = mine.end - 1; index >= mine.begin; --index) {
      work = work_of(params, index);
      cost += cost_of(work);
    }
    int64_t through = cost;
    OF_NO_UNROLL
    for (int distance = 1; distance < min_of(batch, 32); distance *= 2) {
      const int64_t earlier = ptx::shuffle(through, max_of(tile::lane() - distance, 0));
      if (tile::lane() >= distance) through += earlier;
    }
    if (tile::lane() == min_of(batch, 32) - 1) shared().warp_costs[thread / 32] = through;
    if (thread == 0) shared().start_sequence = batch;
    ptx::sync_block();

    int64_t total = 0;
    int64_t position = through - cost;
    OF_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == thread / 32) position += total;
      total += shared().warp_costs[warp];
    }
    // Every team pays the first charge anyway, so that one is left off the line.
    const int64_t size =
        max_of(ceil_div<int64_t>(max_of(total, kCharge) - kCharge, params.teams), kLeastShare);
    const int64_t begin = kCharge + team * size;
    if (position <= begin && begin < position + cost) {
      shared().start_sequence = mine.begin;
      shared().start_position = position;
      shared().start_work = work;
    }
    ptx::sync_block();
    const int32_t sequence = shared().start_sequence;
    return {sequence, sequence < batch ? shared().start_position : 0, begin, begin + size, size};
  }
};

}  // namespace oneflash::decode
