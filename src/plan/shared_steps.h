// The steps around an attention kernel that the GPU back ends share.
#pragma once

#include "core/schedule.h"
#include "kernels/common/params.h"
#include "plan/builder.h"
#include "plan/preliminary.h"

namespace oneflash::plan {

using common::Extents;

inline Extents extents_of(const RowLayout& layout, int32_t heads, int32_t columns) {
  return {layout.entries, layout.rows, heads, columns};
}

// A dense array in the workspace.
Tensor allocate_tensor(Builder& builder, DType dtype, const Extents& extents);

// One float32 for each query and head, with adjacent queries.
Tensor allocate_statistic(Builder& builder, const Problem& problem);

// Whether a tensor's rows can be moved in aligned pieces of 16 bytes.
bool is_aligned(const Tensor& tensor, int32_t columns);

// `extents` are the destination's; its columns past `source_columns` become zero.
void copy_tensor(Builder& builder, const Tensor& source, const Tensor& destination,
                 const Extents& extents, int32_t source_columns);

// Whether only the device knows how many rows each sequence has.
inline bool is_ragged(const RowLayout& layout) { return layout.packed() || layout.used.present(); }

// Whether a row's fate depends on values that only the device knows.
bool has_index_arrays(const Problem& problem);

struct TileOrder {
  int32_t tile_rows;
  bool rows_are_keys;
  int32_t row_step = 0;  // see Schedule; 0 for whole tiles
  int32_t packed_heads = 1;
};

// The part of a kernel's schedule that the host knows. A Preparation completes it.
Schedule order_tiles(const Chip& chip, const Problem& problem, const TileOrder& order);

// An empty one if only the device knows the lengths.
DenseOrder dense_order_of(const Problem& problem, const Schedule& schedule);

// Appends any new keys, and returns the problem with its queries rotated.
Problem append_to_cache(Builder& builder, const Problem& problem);

// Returns the problem with a boolean mask replaced by the same mask in tiles. Without any mask, the
// tiles that a per-key bias leaves no weight become one. With indices nothing changes.
Problem with_mask_in_tiles(Builder& builder, const Problem& problem);

// The same for a kernel that skips blocks of 64 x 64, which gets the quarters of a fine mask too.
Problem with_mask_in_quarters(Builder& builder, const Problem& problem);

// Makes the problem's grad.delta present, and returns what computes it.
Preliminary<common::DeltaParams> plan_delta(Builder& builder, Problem& problem);

// The extents of bias or dbias, with 1 for each axis that it is broadcast along.
Extents score_extents(const Problem& problem, const Tensor& tensor);

}  // namespace oneflash::plan
