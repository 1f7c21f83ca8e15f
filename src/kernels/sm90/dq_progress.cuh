// How far the fused backward's sums of dq have come, for one key head of one sequence.
#pragma once

#include "kernels/ptx/signal.cuh"
#include "kernels/sm90/layout.h"

namespace oneflash::sm90 {

// One counter goes up for each block of sums that is cleared, and after all of those for each tile
// of keys whose additions are complete.
template <KernelSpec kSpec>
class DqProgress {
 public:
  OF_DEVICE DqProgress(const Params& params, const WorkItem& item, int32_t key_head)
      : counter_(params.dq.progress + int64_t{item.batch} * params.problem.kv_heads + key_head),
        blocks_(pieces(params.dq.blocks, item.sequence.queries, kSpec.columns) *
                params.problem.group),
        tiles_(pieces(params.schedule, item.sequence.keys, kSpec.rows)
               << params.log2_query_splits) {}

  OF_DEVICE void advance() const { ptx::count_up(counter_); }
  OF_DEVICE bool is_cleared() const { return ptx::read_count(counter_) >= blocks_; }
  OF_DEVICE bool is_summed() const { return ptx::read_count(counter_) >= blocks_ + tiles_; }

 private:
  // Offsets that overlap can leave a schedule empty, and nobody may wait for its items then.
  OF_DEVICE static uint32_t pieces(const Schedule& schedule, const SequenceSpan& span, int rows) {
    return schedule.items() == 0 ? 0 : ceil_div<uint32_t>(span.length, rows);
  }

  uint32_t* counter_;
  uint32_t blocks_;
  uint32_t tiles_;
};

}  // namespace oneflash::sm90
