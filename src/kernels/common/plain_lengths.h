// The index arrays of most serving calls, for which `locate` needs a third of its instructions.
#pragma once

#include "core/features.h"

namespace oneflash::common {

constexpr bool has_plain_lengths(const Problem& problem) {
  const auto is_plain = [](const IndexArray& array) {
    return !array.present() || (array.dtype == DType::kI32 && array.stride == 1);
  };
  constexpr Features kOthers{Feature::kBatchIndex, Feature::kLeftpad, Feature::kAppend,
                             Feature::kRotary, Feature::kChunk};
  return is_plain(problem.queries.offsets) && is_plain(problem.queries.used) &&
         is_plain(problem.keys.offsets) && is_plain(problem.keys.used) &&
         !features_of(problem).has_any(kOthers);
}

// The same problem, in such a way that the compiler drops the code for what it lacks.
OF_PORTABLE Problem with_plain_lengths(Problem problem) {
  for (IndexArray* array : {&problem.queries.offsets, &problem.queries.used, &problem.keys.offsets,
                            &problem.keys.used}) {
    array->dtype = array->present() ? DType::kI32 : DType::kAbsent;
    array->stride = 1;
  }
  problem.cache.batch_index.dtype = problem.cache.leftpad.dtype = DType::kAbsent;
  problem.append.k.dtype = DType::kAbsent;
  problem.append.rotary_dim = problem.window.chunk = 0;
  return problem;
}

}  // namespace oneflash::common
