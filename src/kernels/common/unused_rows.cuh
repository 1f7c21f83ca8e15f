// Where lengths live on the device, fills the output rows that no tile will write: with NaN where
// the sequence is invalid, and otherwise with the output's filler.
#pragma once

#include "kernels/common/grid.cuh"

namespace oneflash::common {

// The whole warp takes part.
OF_DEVICE void fill_row(const UnusedRows& rows, int32_t entry, int32_t row, bool spoiled) {
  OF_NO_UNROLL
  for (const RowOutput& output : rows.outputs) {
    if (!output.tensor.present()) continue;
    OF_NO_UNROLL
    for (int i = tile::lane(); i < rows.heads * output.columns; i += 32) {
      const int64_t offset =
          output.tensor.offset(entry, row, i / output.columns, i % output.columns);
      tile::store_element(output.tensor, offset, spoiled ? kNaN : output.filler);
    }
  }
}

// Each lane judges a row, then the warp fills those that need it.
OF_DEVICE void fill_unused_rows(const Problem& problem, const UnusedRows& rows, int64_t thread,
                                int64_t threads, bool spoil_all = false) {
  const RowLayout& layout = rows.of_keys ? problem.keys : problem.queries;
  const int64_t tokens = int64_t{layout.entries} * layout.rows;
  OF_NO_UNROLL
  for (int64_t first = thread - tile::lane(); first < tokens; first += threads) {
    const int64_t token = min_of(first + tile::lane(), tokens - 1);
    const VectorPlace place = VectorPlace::of(token, layout.rows, 1);
    bool spoiled = spoil_all;
    bool unused = true;
    if (problem.batch != 0) {
      const Sequence sequence =
          locate(problem, sequence_at(layout, problem.batch, place.entry, place.row));
      const SequenceSpan span = rows.of_keys ? sequence.keys : sequence.queries;
      spoiled = spoiled || !sequence.valid();
      unused = !Range{span.start, span.start + span.length}.contains(place.row);
    }
    uint32_t pending = ptx::ballot((spoiled || unused) && first + tile::lane() < tokens);
    for (; pending != 0; pending &= pending - 1) {
      const int owner = ptx::lowest_set_bit(pending);
      fill_row(rows, ptx::shuffle(place.entry, owner), ptx::shuffle(place.row, owner),
               ptx::shuffle(static_cast<int>(spoiled), owner) != 0);
    }
  }
}

}  // namespace oneflash::common
