// Keeps memory busy while the kernels before this one finish, and while this one starts.
//
// A thread block works out its split before its wait for them, from lengths that may yet change,
// and asks L2 for its first keys. Any length leads into the cache, so that is safe. After the wait
// it starts to load at once, and meanwhile reads the lengths again. It writes nothing until they
// are known to be the same, and otherwise starts over.
#pragma once

#include "kernels/decode/split_kv.cuh"
#include "kernels/ptx/copy.cuh"

namespace oneflash::decode {

// Every thread of the block calls each function. The call is plain, so only its lengths can have
// changed. They are int32, since widening them would wait for the load, and a thread has one at
// most.
template <KernelSpec kSpec>
class Guess {
 public:
  // `keys` is what the thread found for the sequence of its own number.
  OF_DEVICE Guess(const Problem& problem, bool made, const SequenceSpan& keys)
      : problem_(problem), unchecked_(made), length_(keys.valid ? keys.length : -1) {}

  // More than half of a short segment would only hold up the kernels before.
  OF_DEVICE void prefetch(const Segment& segment, int32_t kv_head) const {
    const Range keys = segment.own_keys(L::kBlockKeys);
    const int32_t count = unchecked_ ? min_of(keys.size() / 2, kMostKeys) : 0;
    OF_NO_UNROLL
    for (int32_t n = ptx::thread_index(); n < count; n += L::kThreads) {
      const KeySlot slot = locate_key(problem_, segment.sequence.keys, keys.begin + n);
      if (!slot.valid) continue;
      prefetch_row<kSpec.head_dim>(problem_.k, problem_.head_dim, slot, kv_head);
      prefetch_row<kSpec.value_dim>(problem_.v, problem_.value_dim, slot, kv_head);
    }
  }

  // Waits for the earlier kernels. Loads that follow do not hold up that of the lengths.
  OF_DEVICE void await() {
    if (!unchecked_) return;
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
    if (!checks_a_length()) return;
    const IndexArray& used = problem_.keys.used;
    true_length_ = static_cast<const int32_t*>(used.data)[ptx::thread_index() * used.stride];
  }

  // Call after `await`.
  OF_DEVICE bool was_right() {
    if (!unchecked_) return true;
    unchecked_ = false;
    const int32_t added = problem_.append.present() ? problem_.append.layout.rows : 0;
    bool& wrong = ptx::shared_memory<typename L::Shared>().guessed_wrong;
    if (checks_a_length() && (length_ < 0 || true_length_ != length_ - added)) wrong = true;
    ptx::sync_block();
    return !wrong;
  }

 private:
  using L = Layout<kSpec>;

  // Over all thread blocks, about what memory delivers in the time between two calls.
  static constexpr int32_t kMostKeys =
      64 * 1024 / ((kSpec.head_dim + kSpec.value_dim) * L::kElementBytes);

  OF_DEVICE bool checks_a_length() const {
    return problem_.keys.used.present() && ptx::thread_index() < problem_.batch;
  }

  template <int kColumns>
  OF_DEVICE static void prefetch_row(const Tensor& tensor, int32_t columns, const KeySlot& slot,
                                     int32_t kv_head) {
    const auto* row = static_cast<const unsigned char*>(tensor.data) +
                      tensor.offset(slot.entry, slot.row, kv_head) * L::kElementBytes;
    OF_UNROLL
    for (int byte = 0; byte < kColumns * L::kElementBytes; byte += 128) {
      if (byte < columns * L::kElementBytes) ptx::prefetch_line(row + byte);
    }
  }

  const Problem& problem_;
  bool unchecked_;
  int32_t length_;  // new keys included; -1 if it was invalid
  int32_t true_length_ = 0;
};

}  // namespace oneflash::decode
