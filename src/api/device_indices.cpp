#include "api/device_indices.h"

#include <cstddef>
#include <vector>

#include "api/index_check.h"
#include "cuda/backend.h"

namespace oneflash::api {

void check_device_indices(const Problem& problem, const oneflash_device& device) {
  std::vector<std::vector<std::byte>> copies;
  const auto fetch = [&](IndexArray& array, int64_t rows, int64_t columns = 1) {
    if (!array.present() || rows == 0 || columns == 0) return;
    const int64_t bytes = bytes_of(array.dtype);
    const int64_t down = (rows - 1) * array.stride * bytes;
    const int64_t across = (columns - 1) * array.column_stride * bytes;
    const int64_t low = min_of<int64_t>(down, 0) + min_of<int64_t>(across, 0);
    const int64_t high = max_of<int64_t>(down, 0) + max_of<int64_t>(across, 0) + bytes;
    std::vector<std::byte>& copy = copies.emplace_back(high - low);
    cuda::read_back(copy.data(), static_cast<const std::byte*>(array.data) + low, copy.size(),
                    device);
    array.data = copy.data() - low;
  };
  Problem host = problem;
  for (RowLayout* layout : {&host.queries, &host.keys, &host.append.layout}) {
    fetch(layout->offsets, host.batch + 1);
    fetch(layout->used, host.batch);
  }
  fetch(host.cache.block_table, host.cache.table_rows, host.cache.table_columns);
  fetch(host.cache.batch_index, host.batch);
  fetch(host.cache.leftpad, host.batch);
  fetch(host.append.positions, host.batch);
  check_indices(host);
}

}  // namespace oneflash::api
