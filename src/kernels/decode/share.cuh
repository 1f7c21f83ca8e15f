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

  // Calls `visit(piece)` for each piece of the team. The whole thread block takes part.
  template <typename Visit>
  OF_DEVICE static void for_each_piece(const Params& params, int32_t team, bool leads,
                                       Visit visit) {
    const Problem& problem = params.problem;
    Span span{team, 0, 0, INT64_MAX, 1};
    if (params.splits) span = find_span(params, team, leads);
    for (int64_t batch = span.sequence; batch < problem.batch && span.position < span.end;
         batch += params.splits ? 1 : params.teams) {
      const Work work = Work::of(params, static_cast<int32_t>(batch));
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
        if (params.splits && leads && begin == first && (end != last || params.joins_by_sequence)) {
          const auto teams = static_cast<int32_t>((last - 1 - kCharge) / span.size - team + 1);
          params.joins[params.joins_by_sequence ? batch : team] = {piece.batch, piece.row, team,
                                                                   end != last ? teams : 0};
        }
        visit(piece);
      }
    }
  }

 private:
  static constexpr int64_t kCharge = 2;
  static constexpr int64_t kLeastShare = 2;

  struct Work {
    Sequence sequence;
    Range keys;
    Range blocks;  // never empty
    int32_t groups;

    // Where queries are ragged, another kernel fills in the rows of an invalid sequence.
    OF_DEVICE static Work of(const Params& params, int32_t batch) {
      const Problem& problem = params.problem;
      Work work{locate(problem, batch), {0, 0}, {0, 1}, 0};
      const int32_t queries = work.sequence.queries.length;
      const bool ragged = problem.queries.packed() || problem.queries.used.present();
      if (queries == 0 || (ragged && !work.sequence.valid())) return work;
      work.groups = ceil_div(queries * problem.group, params.row_tiles * kRows);
      if (work.sequence.valid()) {
        work.keys = Band{problem.window, queries, work.sequence.keys.length}.seen_by_any<false>(
            {0, queries});
      }
      if (!work.keys.empty()) work.blocks = blocks_touching(work.keys, L::kBlockKeys);
      return work;
    }

    OF_DEVICE int64_t cost() const { return groups * (kCharge + blocks.size()); }
  };

  // A team's part of the line, and the sequence in which it starts.
  struct Span {
    int32_t sequence;
    int64_t position;  // of that sequence
    int64_t begin;
    int64_t end;
    int64_t size;
  };

  OF_DEVICE static Span find_span(const Params& params, int32_t team, bool leads) {
    auto& shared = ptx::shared_memory<typename L::Shared>();
    const int32_t batch = params.problem.batch;
    const int thread = ptx::thread_index();
    if (leads && !params.joins_by_sequence) params.joins[team] = {};
    const int32_t each = ceil_div(batch, L::kThreads);
    const Range mine{min_of(thread * each, batch), min_of((thread + 1) * each, batch)};
    int64_t cost = 0;
    for (int32_t index = mine.begin; index < mine.end; ++index) {
      cost += Work::of(params, index).cost();
    }
    int64_t through = cost;
    OF_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t earlier = ptx::shuffle(through, max_of(tile::lane() - distance, 0));
      if (tile::lane() >= distance) through += earlier;
    }
    if (tile::lane() == 31) shared.warp_costs[thread / 32] = through;
    if (thread == 0) shared.start_sequence = batch;
    ptx::sync_block();

    int64_t total = 0;
    int64_t position = through - cost;
    OF_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == thread / 32) position += total;
      total += shared.warp_costs[warp];
    }
    // Every team pays the first charge anyway, so that one is left off the line.
    const int64_t size =
        max_of(ceil_div<int64_t>(max_of(total, kCharge) - kCharge, params.teams), kLeastShare);
    const int64_t begin = kCharge + team * size;
    if (position <= begin && begin < position + cost) {
      int32_t index = mine.begin;
      for (; index + 1 < mine.end; ++index) {
        const int64_t next = position + Work::of(params, index).cost();
        if (next > begin) break;
        position = next;
      }
      shared.start_sequence = index;
      shared.start_position = position;
    }
    ptx::sync_block();
    const int32_t sequence = shared.start_sequence;
    return {sequence, sequence < batch ? shared.start_position : 0, begin, begin + size, size};
  }
};

}  // namespace oneflash::decode
