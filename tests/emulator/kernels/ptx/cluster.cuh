#pragma once

#include "core/tensor_map.h"
#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

OF_EXPORTED uint32_t cluster_rank();
OF_EXPORTED void sync_cluster();
OF_EXPORTED uint32_t address_in_block(uint32_t rank, uint32_t address);

OF_EXPORTED void barrier_arrive_in(uint32_t rank, uint64_t& barrier);
OF_EXPORTED void send_to(uint32_t rank, uint32_t destination, const uint32_t (&words)[4],
                         uint64_t& barrier);
OF_EXPORTED void multicast_box(uint32_t destination, const TensorMap& map, const BoxOrigin& at,
                               uint64_t& barrier);

}  // namespace oneflash::ptx
