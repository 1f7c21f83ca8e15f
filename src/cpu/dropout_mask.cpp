#include "core/dropout.h"
#include "cpu/backend.h"
#include "cpu/thread_count.h"
#include "cpu/thread_pool.h"

namespace oneflash::cpu {

void dropout_mask(const DropoutMaskProblem& problem, int32_t most_threads) {
  if (problem.queries == 0 || problem.keys == 0) return;
  const int64_t planes = int64_t{problem.batch} * problem.heads;
  const double elements = static_cast<double>(planes) * problem.queries * problem.keys;
  const Dropout& dropout = problem.dropout;
  parallel_for(planes, threads_for(elements * kWorkOfACopy, most_threads), [&](int64_t plane) {
    const auto batch = static_cast<int32_t>(plane / problem.heads);
    const auto head = static_cast<int32_t>(plane % problem.heads);
    // Without dropout there may be no rng_state, and any stream keeps everything.
    const DropoutStream stream =
        dropout.active() ? DropoutStream::of(dropout, batch, head) : DropoutStream{};
    for (int32_t query = 0; query < problem.queries; ++query) {
      for (int32_t key = 0; key < problem.keys; ++key) {
        *problem.keep.at<uint8_t>(batch, query, head, key) =
            stream.keeps(query, key, dropout.threshold) ? 1 : 0;
      }
    }
  });
}

}  // namespace oneflash::cpu
