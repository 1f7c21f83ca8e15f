// How a preliminary kernel works through its portion; see plan/preliminary.h.
#pragma once

#include "kernels/common/grid.cuh"

namespace oneflash::common {

// Calls `visit(head, piece)` with `kPieceThreads` threads for each piece. Heads go fastest, since
// they are usually adjacent in memory.
template <int kPieceThreads, typename Visit>
OF_DEVICE void for_each_piece(const Portion& portion, Visit visit) {
  if (portion.runs_beside) {
    ptx::pdl_wait();  // the next kernel relies on them without waiting
    ptx::pdl_launch_dependents();
  } else {
    pdl_begin();
  }
  const int64_t step = int64_t{ptx::grid_size()} * (Portion::kThreads / kPieceThreads);
  OF_NO_UNROLL
  for (int64_t index = ptx::thread_index() / kPieceThreads * ptx::grid_size() + ptx::block_index();
       index < portion.heads * portion.pieces; index += step) {
    visit(portion.first_head + index % portion.heads, static_cast<int32_t>(index / portion.heads));
  }
}

}  // namespace oneflash::common
