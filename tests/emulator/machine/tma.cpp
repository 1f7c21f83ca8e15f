// Copies through a tensor map.
#include "machine/tma.h"

#include <cstring>

#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/tma.cuh"
#include "machine/block.h"
#include "machine/cluster.h"
#include "machine/mbarrier.h"
#include "machine/memory.h"

namespace oneflash::emulator {
namespace {

MapContents open_map(const TensorMap& map) {
  require_hopper("TMA");
  if (Fiber::is_on_a_stack(reinterpret_cast<uintptr_t>(&map))) {
    fault("the tensor map is a copy, and not the kernel's parameter");
  }
  MapContents contents{};
  std::memcpy(&contents, &map, sizeof contents);
  if (contents.signature != MapContents::kSignature) fault("the tensor map was never encoded");
  if (contents.rank != MapContents::kRank) fault("a 5-D copy with a ", contents.rank, "-D map");
  return contents;
}

struct BoxCopy {
  static constexpr uint32_t kChunk = 16;

  MapContents map;
  BoxOrigin at;
  uint32_t shared;  // the address there

  uint32_t row_bytes() const { return map.box[0] * map.element_bytes; }
  uint32_t rows() const { return uint32_t{map.box[1]} * map.box[2] * map.box[3] * map.box[4]; }

  // Calls `visit(global address, offset in the row, bytes)` for the part of a row of the box that
  // lies inside the tensor.
  template <typename Visit>
  void visit_row(uint32_t row, Visit visit) const {
    const int64_t origin[] = {at.column, at.row, at.head, at.outer, at.wrap};
    uintptr_t address = map.base;
    for (uint32_t axis = 1; axis < MapContents::kRank; row /= map.box[axis++]) {
      const auto index = static_cast<uint64_t>(origin[axis] + row % map.box[axis]);
      if (index >= map.extents[axis]) return;
      address += index * map.stride_bytes[axis];  // may wrap, as it does in the hardware
    }
    const auto begin = max_of<int64_t>(at.column, 0);
    const auto end = min_of<int64_t>(origin[0] + map.box[0], static_cast<int64_t>(map.extents[0]));
    if (end <= begin) return;
    visit(reinterpret_cast<void*>(address + begin * map.element_bytes),
          (begin - at.column) * map.element_bytes, (end - begin) * map.element_bytes);
  }

  uint32_t chunk_address(uint32_t row, uint32_t offset) const {
    return swizzled(shared + row * row_bytes() + offset, map.swizzle_bytes);
  }

  void load() const {
    for (uint32_t row = 0; row < rows(); ++row) {
      std::byte bytes[256 * sizeof(uint64_t)];
      std::memset(bytes, 0, row_bytes());
      visit_row(row, [&](const void* source, size_t offset, size_t size) {
        check_global(source, size, Access::kRead, 1);
        std::memcpy(bytes + offset, source, size);
      });
      for (uint32_t offset = 0; offset < row_bytes(); offset += kChunk) {
        std::memcpy(write_shared_async(chunk_address(row, offset), kChunk, kChunk), bytes + offset,
                    kChunk);
      }
    }
  }

  void store() const {
    for (uint32_t row = 0; row < rows(); ++row) {
      std::byte bytes[256 * sizeof(uint64_t)];
      for (uint32_t offset = 0; offset < row_bytes(); offset += kChunk) {
        std::memcpy(bytes + offset, read_shared(chunk_address(row, offset), kChunk, kChunk),
                    kChunk);
      }
      visit_row(row, [&](void* target, size_t offset, size_t size) {
        check_global(target, size, Access::kWrite, 1);
        std::memcpy(target, bytes + offset, size);
      });
    }
  }
};

BoxCopy open_box(const TensorMap& map, const BoxOrigin& at, uint32_t shared) {
  const BoxCopy box{open_map(map), at, shared};
  if (box.map.swizzle_bytes > 16 && box.row_bytes() != box.map.swizzle_bytes) {
    fault("a box narrower than its swizzle is not emulated");
  }
  if (at.column * int64_t{box.map.element_bytes} % 16 != 0) {
    fault("a box starts at column ", at.column, ", which is not on 16 bytes");
  }
  return box;
}

}  // namespace
}  // namespace oneflash::emulator

namespace oneflash::ptx {

void prefetch_map(const TensorMap& map) { emulator::open_map(map); }

void load_box(uint32_t destination, const TensorMap& map, const BoxOrigin& at, uint64_t& barrier,
              Eviction /*eviction*/) {
  const emulator::BoxCopy box = emulator::open_box(map, at, destination);
  const uint32_t bytes = box.rows() * box.row_bytes();
  // The old contents may go at any time from now.
  std::memset(emulator::write_shared_async(destination, bytes, 128), emulator::kPoison, bytes);
  emulator::complete_later(barrier, bytes, [box] { box.load(); });
}

void multicast_box(uint32_t destination, const TensorMap& map, const BoxOrigin& at,
                   uint64_t& barrier) {
  for (uint32_t rank = 0; rank < 2; ++rank) {
    load_box(address_in_block(rank, destination), map, at, emulator::twin_in_block(rank, barrier),
             Eviction::kNormal);
  }
}

void store_box(const TensorMap& map, const BoxOrigin& at, uint32_t source) {
  const emulator::BoxCopy box = emulator::open_box(map, at, source);
  emulator::read_shared_async(source, box.rows() * box.row_bytes(), 128);
  emulator::write_later([box] { box.store(); });
}

}  // namespace oneflash::ptx
