// Keeps memory busy while the kernels before this one finish, and while this one starts.
//
// Before its wait for them, a thread block guesses its first piece from lengths that may yet
// change, and asks L2 for some of it. Any length leads into the cache, so that is safe. Straight
// after the wait it starts to load that piece, and only then works out whether the guess was right.
#pragma once

#include "kernels/decode/queries.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
class HeadStart {
 public:
  // The whole thread block takes part.
  OF_DEVICE void take(const Params& params, int32_t team, int32_t member) {
    ptx::begin_guessing();
    Share<kSpec>::guess_first_piece(params, team, [&](const Piece& piece) {
      const PackedRows rows = PackedRows::of(params, piece, member);
      if (rows.count() == 0) return;
      prefetch(params.problem, piece, rows.kv_head);
      if (!piece.new_keys(params, L::kBlockKeys).empty()) return;
      KeyStream<kSpec> stream(params.problem, piece, rows.kv_head);
      ptx::await_earlier_kernels();
      ptx::admit_next_kernel();
      QueryTile<kSpec>::start_copy(params, rows);
      stream.start();
      if (ptx::thread_index() == 0) shared().guess = piece;
      loading_ = true;
      if (stream.is_spoiled()) abandon();  // the piece's own stream must find that out
    });
  }

  // Whether the warp is already loading the piece's queries and first keys. If not, it may start.
  OF_DEVICE bool serves(const Piece& piece) {
    const bool right = loading_ && shared().guess == piece;
    if (!right) abandon();
    loading_ = false;
    return right;
  }

  OF_DEVICE void abandon() {
    if (loading_) ptx::copy_wait<0>();
    loading_ = false;
  }

 private:
  using L = Layout<kSpec>;

  // Over all thread blocks, about what memory delivers in the time between two calls.
  static constexpr int32_t kMostKeys =
      64 * 1024 / ((kSpec.head_dim + kSpec.value_dim) * L::kElementBytes);

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename L::Shared>(); }

  // More than half of a short piece only holds up the kernels before.
  OF_DEVICE static void prefetch(const Problem& problem, const Piece& piece, int32_t kv_head) {
    const Range keys = piece.own_keys(L::kBlockKeys);
    OF_NO_UNROLL
    for (int32_t n = ptx::thread_index(); n < min_of(keys.size() / 2, kMostKeys);
         n += L::kThreads) {
      const KeySlot slot = locate_key(problem, piece.sequence.keys, keys.begin + n);
      if (!slot.valid) continue;
      prefetch_row(problem.k, slot, kv_head, problem.head_dim);
      prefetch_row(problem.v, slot, kv_head, problem.value_dim);
    }
  }

  OF_DEVICE static void prefetch_row(const Tensor& tensor, const KeySlot& slot, int32_t kv_head,
                                     int32_t columns) {
    const auto* row = static_cast<const unsigned char*>(tensor.data) +
                      tensor.offset(slot.entry, slot.row, kv_head) * L::kElementBytes;
    OF_NO_UNROLL
    for (int byte = 0; byte < columns * L::kElementBytes; byte += 128) {
      ptx::prefetch_line(row + byte);
    }
  }

  bool loading_ = false;
};

}  // namespace oneflash::decode
