// Loads through a tensor map.
#include "machine/tma.h"

#include <cstring>

#include "kernels/ptx/tma.cuh"
#include "machine/block.h"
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

struct BoxLoad {
  static constexpr uint32_t kChunk = 16;

  MapContents map;
  BoxOrigin at;
  uint32_t destination;

  uint32_t row_bytes() const { return map.box[0] * map.element_bytes; }
  uint32_t rows() const { return uint32_t{map.box[1]} * map.box[2] * map.box[3] * map.box[4]; }

  // Fills in the part of a row of the box that lies inside the tensor.
  void read_row(uint32_t row, std::byte* target) const {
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
    const auto* source = reinterpret_cast<const void*>(address + begin * map.element_bytes);
    const size_t bytes = (end - begin) * map.element_bytes;
    check_global(source, bytes, Access::kRead, 1);
    std::memcpy(target + (begin - at.column) * map.element_bytes, source, bytes);
  }

  void operator()() const {
    for (uint32_t row = 0; row < rows(); ++row) {
      std::byte bytes[256 * sizeof(uint64_t)];
      std::memset(bytes, 0, row_bytes());
      read_row(row, bytes);
      for (uint32_t offset = 0; offset < row_bytes(); offset += kChunk) {
        const uint32_t address =
            swizzled(destination + row * row_bytes() + offset, map.swizzle_bytes);
        std::memcpy(write_shared_async(address, kChunk, kChunk), bytes + offset, kChunk);
      }
    }
  }
};

}  // namespace
}  // namespace oneflash::emulator

namespace oneflash::ptx {

void prefetch_map(const TensorMap& map) { emulator::open_map(map); }

void load_box(uint32_t destination, const TensorMap& map, const BoxOrigin& at, uint64_t& barrier,
              Eviction /*eviction*/) {
  const emulator::BoxLoad load{emulator::open_map(map), at, destination};
  if (load.map.swizzle_bytes > 16 && load.row_bytes() != load.map.swizzle_bytes) {
    emulator::fault("a box narrower than its swizzle is not emulated");
  }
  if (at.column * int64_t{load.map.element_bytes} % 16 != 0) {
    emulator::fault("a box starts at column ", at.column, ", which is not on 16 bytes");
  }
  const uint32_t bytes = load.rows() * load.row_bytes();
  // The old contents may go at any time from now.
  std::memset(emulator::write_shared_async(destination, bytes, 128), emulator::kPoison, bytes);
  emulator::complete_later(barrier, bytes, load);
}

}  // namespace oneflash::ptx
