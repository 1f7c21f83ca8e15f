#include "cpu/unused_rows.h"

#include <algorithm>

#include "cpu/rows.h"

namespace oneflash::cpu {

void fill_unused_rows(const Kernels& kernels, int32_t batch, const RowLayout& layout,
                      const Tensor& tensor, int32_t heads, int32_t columns, float value) {
  if (!tensor.present() || (!layout.packed() && !layout.used.present())) return;
  FloatRow filler;
  std::fill_n(filler.values, round_up(columns, kLine), value);
  const auto fill = [&](int32_t entry, int32_t begin, int32_t end) {
    for (int32_t row = begin; row < end; ++row) {
      for (int32_t head = 0; head < heads; ++head) {
        write_row(kernels, tensor, address(tensor, entry, row, head), columns, filler.values);
      }
    }
  };
  for (int32_t index = 0; index < batch; ++index) {
    const SequenceSpan span = locate_rows(layout, batch, index);
    fill(span.entry, span.start + span.length, span.start + span.room);
  }
  if (layout.packed()) {
    fill(0, 0, static_cast<int32_t>(layout.offsets(0)));
    fill(0, static_cast<int32_t>(layout.offsets(batch)), layout.rows);
  }
}

}  // namespace oneflash::cpu
