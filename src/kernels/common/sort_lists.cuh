// Copies each list of `indices` in roughly rising order of its keys. Tiles that run together then
// add to a narrow band of dk and dv, which stays in L2. Keys of one bucket are in no fixed order.
#pragma once

#include "kernels/common/grid.cuh"

namespace oneflash::common {

// A thread block takes a list, and a thread has a bucket.
template <KernelSpec kSpec>
struct SortLists {
  using Layout = SortListsLayout<kSpec>;
  using Params = SortListsParams;

  OF_DEVICE static void run(const Params& params) {
    auto& shared = ptx::shared_memory<typename Layout::Shared>();
    const Extents& extents = params.extents;
    const Tensor& lists = params.lists;
    const int thread = ptx::thread_index();
    for (int64_t index = ptx::block_index(); index < extents.vectors(); index += ptx::grid_size()) {
      const VectorPlace place = VectorPlace::of(index, extents.rows, extents.heads);
      const IndexArray list{lists.at<char>(0, 0, 0) + place.in(lists)*bytes_of(lists.dtype),
                            lists.column_stride, 0, lists.dtype};
      int32_t* sorted = params.sorted.at<int32_t>(place.entry, place.row, place.head);
      shared.next[thread] = 0;
      ptx::sync_block();
      for (bool places = false;; places = true) {
        for (int32_t position = thread; position < extents.columns; position += kThreads) {
          // Both ends lie outside every sequence.
          const auto key =
              static_cast<int32_t>(clamp_to<int64_t>(list(position), -1, kMaxSequence));
          const uint32_t bucket =
              min_of<uint32_t>(static_cast<uint32_t>(key) >> params.shift, kThreads - 1);
          const uint32_t slot = ptx::atomic_add(&shared.next[bucket], 1U);
          if (places) sorted[slot] = key;
        }
        ptx::sync_block();
        if (places) break;
        uint32_t first = 0;
        for (int bucket = 0; bucket < thread; ++bucket) first += shared.next[bucket];
        ptx::sync_block();
        shared.next[thread] = first;
        ptx::sync_block();
      }
    }
  }
};

}  // namespace oneflash::common
