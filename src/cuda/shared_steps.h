// The steps around an attention kernel that the GPU back ends share.
#pragma once

#include <span>

#include "core/schedule.h"
#include "cuda/launcher.h"
#include "kernels/common/params.h"

namespace oneflash::cuda {

using common::Extents;

inline Extents extents_of(const RowLayout& layout, int32_t heads, int32_t columns) {
  return {layout.entries, layout.rows, heads, columns};
}

// A dense array in the workspace.
Tensor allocate_tensor(Launcher& launcher, DType dtype, const Extents& extents);

// Whether a tensor's rows can be moved in aligned pieces of 16 bytes.
bool is_aligned(const Tensor& tensor, int32_t columns);

// `extents` are the destination's; its columns past `source_columns` become zero.
void copy_tensor(Launcher& launcher, const Tensor& source, const Tensor& destination,
                 const Extents& extents, int32_t source_columns);

struct TileOrder {
  int32_t tile_rows;
  bool rows_are_keys;
  int64_t persistent_blocks;  // 0 if there is a block for each item
  int32_t row_step = 0;       // see Schedule; 0 for whole tiles
  int32_t padding = 1;        // rows of dk and dv are filled up to a multiple of this
  int64_t counters = 0;       // if not 0, the schedule's counter is the first of so many zeros
  // The kernel is one of several that fill each other's gaps, so its blocks start at different
  // times. They share one clearing of their counters: the first notes here where the others' are.
  std::span<uint32_t>* spare_counters = nullptr;
};

// Makes the schedule of one kernel. Also fills the rows of the pass's outputs on that side (out and
// lse, dq and delta, or dk and dv) that the kernel will not write.
Schedule schedule_tiles(Launcher& launcher, const Problem& problem, const TileOrder& order);

// The filling alone, for the queries' side.
void fill_unused_rows(Launcher& launcher, const Problem& problem);

// Appends any new keys, and returns the problem with its queries rotated.
Problem append_to_cache(Launcher& launcher, const Problem& problem);

// Returns the problem with a boolean mask replaced by the same mask in tiles.
Problem with_mask_in_tiles(Launcher& launcher, const Problem& problem);

// Computes delta, and returns the problem with grad.delta present.
Problem with_delta(Launcher& launcher, const Problem& problem);

// The extents of bias or dbias, with 1 for each axis that it is broadcast along.
Extents score_extents(const Problem& problem, const Tensor& tensor);

}  // namespace oneflash::cuda
