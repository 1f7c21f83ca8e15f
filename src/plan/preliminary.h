// A preliminary kernel makes, head by head, an array that an attention kernel reads: delta, or V in
// another form. On the whole GPU it is limited by memory, and the tensor cores stand idle. A few
// multiprocessors each go twice as fast. So on Hopper only the first heads may be done in advance,
// and the rest on a part of the GPU, while the attention kernel starts on the other part.
#pragma once

#include <algorithm>

#include "kernels/common/params.h"
#include "plan/builder.h"

namespace oneflash::plan {

inline common::Portion portion_of(const common::Extents& extents, int32_t piece_rows) {
  return {0, int64_t{extents.entries} * extents.heads, ceil_div(extents.rows, piece_rows)};
}

// By default, all is done in advance.
struct Overlap {
  int64_t late_heads = 0;
  int64_t multiprocessors = 0;  // that work on them
  uint32_t early_items = 0;     // the reader's, which need none of them
};

template <typename Params>
class Preliminary {
 public:
  // `params` has the portion of all heads.
  Preliminary(Builder& builder, const Kernel& kernel, const Params& params)
      : builder_(builder), kernel_(kernel), rest_(params) {}

  // At most twice, and before any launch.
  void also_clear(const common::Zeros& zeros) {
    rest_.portion.zeros[rest_.portion.zeros[0].pieces == 0 ? 0 : 1] = zeros;
  }

  // Launches only the work that is not by heads.
  void launch_other_work() { launch_heads(0, builder_.chip().multiprocessors()); }

  // Launches whatever is left. With an overlap, the reader must be the next kernel.
  void launch(const Overlap& overlap = {}) {
    launch_heads(rest_.portion.heads - overlap.late_heads, builder_.chip().multiprocessors());
    rest_.portion.runs_beside = true;
    launch_heads(overlap.late_heads, overlap.multiprocessors);
  }

 private:
  void launch_heads(int64_t heads, int64_t blocks) {
    Params part = rest_;
    part.portion.heads = heads;
    const int64_t pieces = std::max(
        {heads * part.portion.pieces, part.portion.other_pieces, part.portion.zeros[0].pieces});
    builder_.launch(kernel_, min_of(blocks, pieces), part,
                    part.portion.runs_beside ? Dependency::kLatePortion : Dependency::kPdl);
    rest_.portion.first_head += heads;
    rest_.portion.heads -= heads;
    rest_.portion.other_pieces = 0;
    std::ranges::fill(rest_.portion.zeros, common::Zeros{});
  }

  Builder& builder_;
  const Kernel& kernel_;
  Params rest_;
};

}  // namespace oneflash::plan
