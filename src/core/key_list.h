// Top-k attention: the keys that `indices` lists for one query and key head.
//
// Back ends then take that query's heads for the rows of a tile of scores, and the positions in its
// list for the columns.
#pragma once

#include "core/sequence.h"
#include "core/visibility.h"

namespace oneflash {

struct KeyList {
  static constexpr int32_t kSkipped = -1;

  IndexArray entries;
  int32_t count;
  Range visible;  // by position, which keeps them inside the sequence

  OF_PORTABLE static KeyList of(const Problem& problem, const Sequence& sequence, int32_t query,
                                int32_t kv_head) {
    const Tensor& indices = problem.indices;
    const SequenceSpan& span = sequence.queries;
    const int64_t first = indices.offset(span.entry, span.start + query, kv_head);
    return {{static_cast<const char*>(indices.data) + first * bytes_of(indices.dtype),
             indices.column_stride, 0, indices.dtype},
            problem.index_count,
            Band{problem.window, span.length, sequence.keys.length}.keys_of(query)};
  }

  OF_PORTABLE int32_t key_at(int32_t position) const {
    const int64_t key = position < count ? entries(position) : kSkipped;
    return visible.begin <= key && key < visible.end ? static_cast<int32_t>(key) : kSkipped;
  }
};

}  // namespace oneflash
