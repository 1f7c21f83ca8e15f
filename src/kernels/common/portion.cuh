// How a preliminary kernel works through its portion; see plan/preliminary.h.
#pragma once

#include "kernels/common/grid.cuh"

namespace oneflash::common {

struct NoOtherPieces {
  OF_DEVICE void operator()(int64_t /*number*/) const {}
};

// Calls `visit(head, piece)` with `kPieceThreads` threads for each piece. Heads go fastest, since
// they are usually adjacent in memory. Before those it calls `other(number)` for the other pieces.
template <int kPieceThreads, typename Visit, typename Other = NoOtherPieces>
OF_DEVICE void for_each_piece(const Portion& portion, Visit visit, Other other = {}) {
  pdl_begin();
  for (const Zeros& zeros : portion.zeros) clear<Portion::kThreads>(zeros);
  const int64_t step = int64_t{ptx::grid_size()} * (Portion::kThreads / kPieceThreads);
  int64_t index = ptx::thread_index() / kPieceThreads * ptx::grid_size() + ptx::block_index();
  OF_NO_UNROLL
  for (; index < portion.other_pieces; index += step) other(index);
  OF_NO_UNROLL
  for (index -= portion.other_pieces; index < portion.heads * portion.pieces; index += step) {
    visit(index % portion.heads, static_cast<int32_t>(index / portion.heads));
  }
}

}  // namespace oneflash::common
