// Where each sequence's rows lie. Index arrays may hold anything, so all that is read from them is
// clamped into the tensors, and the sequence is marked invalid if that changed it.
#pragma once

#include "core/problem.h"

namespace oneflash {

// One sequence's rows in one tensor.
struct SequenceSpan {
  int32_t entry;   // the index on the batch axis; for a paged cache, the row of the block table
  int32_t start;   // the first row in use; for a paged cache, counted through its pages
  int32_t length;  // the rows in use
  int32_t room;    // the rows from `start` that belong to the sequence, in use or not
  bool valid;      // if not, the sequence's results are NaN
};

namespace detail {

OF_PORTABLE int32_t clamp_index(int64_t value, int32_t low, int32_t high, bool& valid) {
  valid = valid && low <= value && value <= high;
  return static_cast<int32_t>(clamp_to<int64_t>(value, low, high));
}

// The rows between two offsets. An offset out of order spoils every sequence that it bounds.
OF_PORTABLE SequenceSpan packed_span(const IndexArray& offsets, int32_t rows, int32_t batch,
                                     int32_t index) {
  const int64_t begin = offsets(index);
  const int64_t end = offsets(index + 1);
  SequenceSpan span{};
  span.valid = (index == 0 || offsets(index - 1) <= begin) &&
               (index + 1 == batch || end <= offsets(index + 2));
  span.start = clamp_index(begin, 0, rows, span.valid);
  span.room = clamp_index(end, span.start, rows, span.valid) - span.start;
  span.length = span.room;
  return span;
}

}  // namespace detail

// For queries and appended keys; `locate_keys` knows about caches too.
OF_PORTABLE SequenceSpan locate_rows(const RowLayout& layout, int32_t batch, int32_t index) {
  SequenceSpan span = layout.packed()
                          ? detail::packed_span(layout.offsets, layout.rows, batch, index)
                          : SequenceSpan{index, 0, layout.rows, layout.rows, true};
  const int64_t length = layout.used.present() ? layout.used(index) : span.room;
  span.length = detail::clamp_index(length, 0, min_of(span.room, layout.longest), span.valid);
  return span;
}

// The sequence that row `row` of batch entry `entry` lies in or, outside all, is nearest to.
OF_PORTABLE int32_t sequence_at(const RowLayout& layout, int32_t batch, int32_t entry,
                                int32_t row) {
  if (!layout.packed()) return entry;
  int32_t low = 0;
  for (int32_t high = batch; high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    (layout.offsets(middle) <= row ? low : high) = middle;
  }
  return low;
}

// A cache length of -1 before one new key marks a batch's padding, as transformers does: that
// sequence has no keys, and its new one must not be written.
OF_PORTABLE int32_t least_cache_length(const Append& append) {
  return append.layout.rows == 1 && !append.layout.packed() ? -1 : 0;
}

// The keys that a sequence attends to. Appended ones are counted, and are the last.
OF_PORTABLE SequenceSpan locate_keys(const Problem& problem, int32_t index) {
  const RowLayout& layout = problem.keys;
  const Cache& cache = problem.cache;
  SequenceSpan span{index, 0, layout.rows, layout.rows, true};
  int64_t end = layout.rows;
  if (cache.paged()) {
    span.room = static_cast<int32_t>(
        min_of<int64_t>(int64_t{cache.table_columns} * layout.rows, kMaxSequence));
    end = span.room;
    if (layout.packed()) {
      const SequenceSpan lengths =
          detail::packed_span(layout.offsets, INT32_MAX, problem.batch, index);
      span.valid = lengths.valid;
      end = lengths.length;
    }
  } else if (layout.packed()) {
    span = detail::packed_span(layout.offsets, layout.rows, problem.batch, index);
    end = span.room;
  }
  if (cache.batch_index.present()) {
    const int32_t entries = cache.paged() ? cache.table_rows : layout.entries;
    span.entry = detail::clamp_index(cache.batch_index(index), 0, entries - 1, span.valid);
  }
  if (layout.used.present()) {
    end = detail::clamp_index(layout.used(index), least_cache_length(problem.append), span.room,
                              span.valid);
  }
  int32_t padding = 0;
  if (cache.leftpad.present()) {
    const auto filled = static_cast<int32_t>(clamp_to<int64_t>(end, 0, span.room));
    padding = detail::clamp_index(cache.leftpad(index), 0, filled, span.valid);
  }
  if (problem.append.present()) {
    const SequenceSpan added = locate_rows(problem.append.layout, problem.batch, index);
    span.valid = span.valid && added.valid;
    end += added.length;
  }
  span.start += padding;
  span.room -= padding;
  span.length =
      detail::clamp_index(end - padding, 0, min_of(span.room, layout.longest), span.valid);
  return span;
}

// The rotary position of a sequence's first appended key. It may lie outside the tables.
OF_PORTABLE int64_t rotary_position(const Problem& problem, int32_t index) {
  return problem.append.positions.present() ? problem.append.positions(index)
                                            : problem.keys.used(index);
}

struct Sequence {
  SequenceSpan queries;
  SequenceSpan keys;

  OF_PORTABLE constexpr bool valid() const { return queries.valid && keys.valid; }
};

OF_PORTABLE Sequence locate(const Problem& problem, int32_t index) {
  Sequence sequence{locate_rows(problem.queries, problem.batch, index),
                    locate_keys(problem, index)};
  const Append& append = problem.append;
  if (append.rotary_dim != 0) {
    const int32_t added = locate_rows(append.layout, problem.batch, index).length;
    const int32_t queries = sequence.queries.length;
    const int32_t needed = max_of(added, append.queries_advance ? queries : min_of(queries, 1));
    const int64_t position = rotary_position(problem, index);
    if (needed > 0 && (position < 0 || position > append.rotary_rows - needed)) {
      sequence.keys.valid = false;
    }
  }
  return sequence;
}

// A key's place in k and v.
struct KeySlot {
  int32_t entry;
  int32_t row;
  bool valid;  // false if its page number is out of range; the slot must then not be touched
};

// `page` is as the block table has it.
OF_PORTABLE constexpr KeySlot slot_in_page(const Problem& problem, int64_t page, int32_t row) {
  const bool valid = 0 <= page && page < problem.keys.entries;
  return {valid ? static_cast<int32_t>(page) : 0, row, valid};
}

// `key` counts from the sequence's first, and is below its length.
OF_PORTABLE KeySlot locate_key(const Problem& problem, const SequenceSpan& keys, int32_t key) {
  const int32_t row = keys.start + key;
  if (!problem.cache.paged()) return {keys.entry, row, true};
  const int32_t page_rows = problem.keys.rows;
  return slot_in_page(problem, problem.cache.block_table(keys.entry, row / page_rows),
                      row % page_rows);
}

}  // namespace oneflash
