// Scales and rounds the fused backward's sums into dq. A thread block takes one block of queries of
// one head.
#pragma once

#include "kernels/sm90/layout.h"
#include "kernels/tile/fragment.cuh"

namespace oneflash::sm90 {

template <KernelSpec kSpec>
struct FinishDq {
  using Layout = FinishLayout<kSpec>;
  using Params = FinishParams;

  OF_DEVICE static void run(const Params& params) {
    const Problem& problem = params.problem;
    const int block_rows = params.schedule.tile_rows;
    ptx::await_earlier_kernels();
    if (ptx::block_index() >= params.schedule.items()) return;
    const WorkItem item = work_item(problem, params.schedule, ptx::block_index());
    if (!item.has_work(false)) return;
    const int thread = ptx::thread_index();
    const int64_t block =
        first_block(problem.queries, item.sequence.queries, item.batch, block_rows) +
        item.row / block_rows;
    const float* sums = params.dq_sums + DqSums::offset(problem, block, item.head);
    float piece[DqSums::kPieceFloats / kGroupThreads];
    OF_UNROLL
    for (int i = 0; i < 32; i += 4) {
      const auto four =
          *reinterpret_cast<const tile::Floats4*>(sums + DqSums::place(thread, i / 4));
      OF_UNROLL
      for (int n = 0; n < 4; ++n) piece[i + n] = four.value[n];
    }
    const int32_t shift = thread / kGroupThreads * 64;
    const int32_t column = block_rows == 64 ? shift : 0;
    const SequenceSpan& span = item.sequence.queries;
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int32_t row =
          item.row + shift - column + thread / 32 % 4 * 16 + tile::lane_row() + 8 * half;
      tile::store_row<kSpec.dtype>(
          problem.grad.dq.at<uint16_t>(span.entry, span.start + row, item.head, column),
          row < span.length, problem.head_dim - column, piece, half, problem.scale);
    }
  }
};

}  // namespace oneflash::sm90
