// A preliminary kernel makes, head by head, an array that an attention kernel reads: delta, or V in
// another form. It can clear parts of the workspace in passing, which saves a launch.
#pragma once

#include <algorithm>

#include "kernels/common/params.h"
#include "plan/builder.h"

namespace oneflash::plan {

inline common::Portion portion_of(const common::Extents& extents, int32_t piece_rows) {
  return {int64_t{extents.entries} * extents.heads, ceil_div(extents.rows, piece_rows)};
}

template <typename Params>
class Preliminary {
 public:
  Preliminary(Builder& builder, const Kernel& kernel, const Params& params)
      : builder_(builder), kernel_(kernel), params_(params) {}

  // At most twice, and before the launch.
  void also_clear(const common::Zeros& zeros) {
    params_.portion.zeros[params_.portion.zeros[0].pieces == 0 ? 0 : 1] = zeros;
  }

  void leave_out_heads() { params_.portion.heads = 0; }

  // A second call does nothing.
  void launch() {
    common::Portion& portion = params_.portion;
    const int64_t pieces =
        std::max({portion.heads * portion.pieces, portion.other_pieces, portion.zeros[0].pieces});
    builder_.launch(kernel_, min_of<int64_t>(builder_.chip().multiprocessors(), pieces), params_,
                    Dependency::kPdl);
    portion = {};
  }

 private:
  Builder& builder_;
  const Kernel& kernel_;
  Params params_;
};

}  // namespace oneflash::plan
