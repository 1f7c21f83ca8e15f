// Reads the lse and delta of the queries that a backward kernel works on.
#pragma once

#include "kernels/blockwise/task.cuh"

namespace oneflash::blockwise {

struct QueryStats {
  float lse;
  float delta;

  // A query past the end gets the stats of the last, and must be given no weight.
  OF_DEVICE static QueryStats read(const Problem& problem, const SequenceSpan& span, int32_t query,
                                   int32_t head) {
    const int32_t token = span.start + min_of(query, span.length - 1);
    return {*problem.lse.at<const float>(span.entry, token, head),
            *problem.grad.delta.at<const float>(span.entry, token, head)};
  }
};

// Where rows are queries, a lane keeps those of its two.
class RowStatsReader {
 public:
  // `row` is the lane's first of the tile.
  template <KernelSpec kSpec>
  OF_DEVICE static RowStatsReader of(const Params& params, const Task& task, int row) {
    RowStatsReader reader;
    attention::RowStats& stats = reader.stats_;
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const GqaPacking::Row own = task.row_at<kSpec>(row + 8 * half);
      const QueryStats read =
          QueryStats::read(params.problem, task.item.sequence.queries, own.token, own.head);
      stats.lses[half] = own.exists ? attention::lse_log2_of(read.lse) : kInfinity;
      stats.deltas[half] = params.measures_delta ? 0.0F : read.delta;
    }
    reader.huge_ = ptx::any(attention::is_huge(stats.lses[0]) || attention::is_huge(stats.lses[1]));
    return reader;
  }

  OF_DEVICE const attention::RowStats& stats() const { return stats_; }
  OF_DEVICE bool huge() const { return huge_; }

 private:
  attention::RowStats stats_;
  bool huge_;
};

// Where columns are queries, a thread fetches one query's a block ahead and then publishes them in
// shared memory. A barrier must come between publishing and use.
template <int kColumns, bool kIndexed = false>
class ColumnStatsReader {
 public:
  OF_DEVICE explicit ColumnStatsReader(StatsBuffers<kColumns>& buffers) : buffers_(buffers) {}

  OF_DEVICE void fetch(const Problem& problem, const Task& task, const Block& block) {
    const int32_t column = block.column + ptx::thread_index() % kColumns;
    fetched_ = QueryStats::read(
        problem, task.item.sequence.queries, kIndexed ? task.item.row : column,
        kIndexed ? min_of(task.heads.begin + column, task.heads.end - 1) : block.head);
  }

  OF_DEVICE void publish() {
    buffer_ ^= 1;
    if (ptx::thread_index() >= kColumns) return;
    const int slot = attention::ColumnStats::slot(ptx::thread_index());
    buffers_.lses[buffer_][slot] = attention::lse_log2_of(fetched_.lse);
    buffers_.deltas[buffer_][slot] = fetched_.delta;
  }

  // From column `first` of the block, a multiple of 16.
  OF_DEVICE attention::ColumnStats stats(int first = 0) const {
    return {buffers_.lses[buffer_] + first, buffers_.deltas[buffer_] + first};
  }

  OF_DEVICE bool huge() const {
    bool found = false;
    OF_UNROLL
    for (int first = 0; first < kColumns; first += 32) {
      found |= attention::is_huge(buffers_.lses[buffer_][first + tile::lane() % kColumns]);
    }
    return ptx::any(found);
  }

 private:
  StatsBuffers<kColumns>& buffers_;
  int buffer_ = 0;
  QueryStats fetched_{};
};

}  // namespace oneflash::blockwise
