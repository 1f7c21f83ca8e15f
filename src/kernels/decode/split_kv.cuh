// Split-KV, balanced from lengths that only the device knows.
//
// The batch's work is counted in blocks of keys, sequence after sequence, plus kCharge for starting
// on each: cost[b] = kCharge + blocks[b]. With size = ceil(sum(cost) / splits), split s takes
// [s * size, (s + 1) * size) of the prefix sum. Every thread block works that out for itself.
#pragma once

#include "core/visibility.h"
#include "kernels/decode/layout.h"
#include "kernels/tile/fragment.cuh"

namespace oneflash::decode {

// Some blocks of one sequence's keys, for some of its rows.
struct Segment {
  int32_t batch;
  Sequence sequence;
  int32_t row;  // the split's first
  Range keys;   // those that any query sees
  Range blocks;
  bool continues;        // an earlier split has the blocks before
  int32_t later_blocks;  // left to the splits that follow
  int32_t share;         // what each of those can take

  OF_DEVICE bool is_whole() const { return !continues && later_blocks == 0; }
  OF_DEVICE int slot() const { return continues ? 0 : 1; }

  OF_DEVICE Range own_keys(int32_t step_keys) const {
    return {max_of(keys.begin, blocks.begin * step_keys), min_of(keys.end, blocks.end * step_keys)};
  }

  // Those of them that the kernel must first write to the cache.
  OF_DEVICE Range new_keys(const Params& params, int32_t step_keys) const {
    if (!params.appends) return {0, 0};
    const int32_t old_keys = sequence.keys.length - params.problem.append.layout.rows;
    return {max_of(old_keys, blocks.begin * step_keys), own_keys(step_keys).end};
  }

  // For the thread that leads. Returns whether there was anything to note.
  OF_DEVICE bool note_combine(const Params& params, int32_t split) const {
    if (!params.split_kv || continues || (is_whole() && !params.combines_by_sequence)) return false;
    params.combines[params.combines_by_sequence ? batch : split] = {
        batch, row, split, is_whole() ? 0 : 1 + ceil_div(later_blocks, share)};
    return true;
  }
};

template <KernelSpec kSpec>
class SplitKv {
 public:
  using L = Layout<kSpec>;
  using Position = typename L::Position;

  // A split's part of the prefix sum, and a sequence in or shortly before which it starts.
  struct Span {
    int32_t sequence;
    Position position;  // of that sequence
    Position begin;
    Position end;
  };

  // The whole thread block takes part. It waits for the earlier kernels.
  OF_DEVICE static Span find(const Params& params, int32_t split) {
    const Span span = params.split_kv ? search(params, split) : Span{split, 0, 0, INT32_MAX};
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
    return span;
  }

  // Where each thread measured one sequence at most, the first segment takes no reading of its own.
  template <typename Visit>
  OF_DEVICE static void for_each_segment(const Params& params, Span span, Visit visit) {
    const auto share = static_cast<int32_t>(min_of<Position>(span.end - span.begin, INT32_MAX));
    const uint32_t first_sequence = span.sequence;
    for (uint32_t index = first_sequence;
         index < static_cast<uint32_t>(params.problem.batch) && span.position < span.end;
         index += params.split_kv ? 1 : params.splits.value()) {
      const auto batch = static_cast<int32_t>(index);
      const Work work =
          params.split_kv && index == first_sequence ? shared().start_work : measure(params, batch);
      const int32_t groups = kSpec.has(Feature::kVarlenQ) ? work.groups : 1;
      for (int32_t group = 0; group < groups && span.position < span.end; ++group) {
        const Position first = span.position + kCharge;
        const Position last = first + work.blocks.size();
        if (params.split_kv) span.position = last;
        const Position begin = max_of(first, span.begin);
        const Position end = min_of(last, span.end);
        if (end <= begin) continue;
        const auto later_blocks = static_cast<int32_t>(last - end);
        const Range blocks{work.blocks.begin + static_cast<int32_t>(begin - first),
                           work.blocks.end - later_blocks};
        visit(Segment{batch, work.sequence, group * params.split_rows(), work.keys, blocks,
                      begin != first, later_blocks, share});
      }
    }
  }

 private:
  static constexpr Position kLeastSplitCost = 2;

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename L::Shared>(); }

  // Where queries are ragged, another kernel fills in the rows of an invalid sequence.
  OF_DEVICE static Work measure(const Params& params, int32_t batch) {
    const Problem& problem = params.problem;
    Work work{locate(problem, batch), {0, 0}, {0, 1}, 1};
    const int32_t queries = work.sequence.queries.length;
    if (problem.queries.packed() || problem.queries.used.present()) {
      work.groups =
          work.sequence.valid() ? ceil_div(queries * problem.group, params.split_rows()) : 0;
    }
    if (work.sequence.valid() && queries != 0) {
      work.keys =
          Band{problem.window, queries, work.sequence.keys.length}.seen_by_any<false>({0, queries});
    }
    if (!work.keys.empty()) work.blocks = blocks_touching(work.keys, L::kBlockKeys);
    return work;
  }

  // Also leaves the work of the span's sequence in shared memory.
  OF_DEVICE static Span search(const Params& params, int32_t split) {
    const int32_t batch = params.problem.batch;
    const int thread = ptx::thread_index();
    const int32_t each = ceil_div<uint32_t>(batch, L::kThreads);
    const Range mine{min_of(thread * each, batch), min_of((thread + 1) * each, batch)};
    Position cost = 0;
    Work work{};
    OF_NO_UNROLL
    for (int32_t index = mine.end - 1; index >= mine.begin; --index) {
      ptx::pdl_wait();  // here, after the loop's set-up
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
    // Every split pays the first charge anyway, so that one is left out.
    const Position last = max_of<Position>(total - kCharge - 1, 0);
    const Position quotient = last <= INT32_MAX ? params.splits.quotient(static_cast<int32_t>(last))
                                                : last / params.splits.value();
    const Position size = max_of<Position>(quotient + 1, kLeastSplitCost);
    const Position begin = kCharge + split * size;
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
