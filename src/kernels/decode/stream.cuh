// A warp's own ring of keys and values. No other warp reads it, so the steady state has no barrier.
#pragma once

#include "kernels/attention/padding.cuh"
#include "kernels/decode/rows.cuh"
#include "kernels/decode/split_kv.cuh"
#include "kernels/ptx/copy.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
class KeyStream {
 public:
  using L = Layout<kSpec>;

  OF_DEVICE KeyStream(const Problem& problem, const Segment& segment, const PackGqaRows& rows)
      : problem_(problem),
        segment_(segment),
        rows_(rows),
        whole_rows_(!problem.cache.paged() && !is_masked() && problem.head_dim == kSpec.head_dim &&
                    problem.value_dim == kSpec.value_dim) {}

  OF_DEVICE static int warp() { return ptx::thread_index() / 32; }
  OF_DEVICE static int slice() { return warp() % L::kSlices; }
  OF_DEVICE static int32_t first_key(int32_t block) {
    return block * L::kBlockKeys + warp() / L::kSlices * kSpec.columns;
  }

  OF_DEVICE static auto& stage_at(int stage) {
    return ptx::shared_memory<typename L::Shared>().stages[warp()][stage];
  }
  OF_DEVICE static uint32_t keys(int stage) { return ptx::shared_address(&stage_at(stage).keys); }
  OF_DEVICE static uint32_t values(int stage) {
    return ptx::shared_address(&stage_at(stage).values);
  }

  // Whether some page that was asked for does not exist.
  OF_DEVICE bool is_spoiled() const { return ptx::any(spoiled_); }

  // Fills the ring. `before()` runs once the addresses have been worked out.
  template <typename Before>
  OF_DEVICE void start(Before before) {
    OF_NO_UNROLL
    for (int stage = 0; stage < kSpec.stages; ++stage) {
      if (stage == 0) {
        before();
        if (looks_ahead()) next_slot_ = locate(segment_.blocks.begin);
      }
      fetch(segment_.blocks.begin + stage, stage);
    }
  }

  // Starts to load a block, each in turn. Keys that no query sees become zeros.
  OF_DEVICE void fetch(int32_t block, int stage) {
    const int32_t key = first_key(block);
    if (block >= segment_.blocks.end) {
      // The empty group keeps the count of pending ones the same.
    } else if (whole_rows_ && segment_.keys.begin <= key &&
               key + kSpec.columns <= segment_.keys.end) {
      copy_adjacent_rows<L::kKeyColumns>(keys(stage), problem_.k, key);
      copy_adjacent_rows<L::kValueColumns>(values(stage), problem_.v, key);
    } else {
      const KeySlot slot = looks_ahead() ? next_slot_ : locate(block);
      const uint32_t present = ptx::ballot(slot.valid);
      copy_rows<L::kKeyColumns>(keys(stage), problem_.k, problem_.head_dim, slot, present);
      copy_rows<L::kValueColumns>(values(stage), problem_.v, problem_.value_dim, slot, present);
      if (looks_ahead()) next_slot_ = locate(block + 1);
    }
    ptx::copy_commit();
  }

 private:
  // The wheel has room for that code in the plain kernels alone.
  static constexpr bool kSkipsPadding = is_plain(kSpec) && kSpec.has(Feature::kBias);
  template <int kColumns>
  using TileOf = typename L::template Tile<kColumns>;

  // Pages are looked up a step early, so that copies do not wait for the table. That gains 0.7%
  // with steps of 16 keys, but loses up to 4% with steps of 32.
  OF_DEVICE bool looks_ahead() const {
    return (kSpec.columns == 16 && problem_.cache.paged()) || is_masked();
  }

  OF_DEVICE bool is_masked() const {
    return (kSpec.has(Feature::kMask) && problem_.mask.present()) || may_be_padded();
  }

  // By a bias that all the rows share.
  OF_DEVICE bool may_be_padded() const {
    return kSkipsPadding && problem_.bias.present() && problem_.bias.head_stride == 0 &&
           rows_.queries.length == 1 && !problem_.mask.present();
  }

  // Padding leaves a real key at one end or the other.
  OF_DEVICE bool is_padding(int32_t key) const {
    const Tensor& bias = problem_.bias;
    const auto bits_of = [&](int32_t which) {
      return tile::load_bits(bias, bias.offset(rows_.batch, 0, 0, which));
    };
    const uint32_t bits[] = {bits_of(key), bits_of(segment_.keys.begin),
                             bits_of(segment_.keys.end - 1)};
    const auto value = [&](int n) { return tile::value_of_bits(bits[n], bias.dtype); };
    return !attention::may_get_weight(value(0), ptx::max(value(1), value(2)));
  }

  // Whether the mask or the bias shows a key to any row. Others are not read, as in a static
  // cache's unused end.
  OF_DEVICE bool is_shown(int32_t key) const {
    if (may_be_padded()) return !is_padding(key);
    const Tensor& mask = problem_.mask;
    const int count = (mask.row_stride | mask.head_stride) == 0 ? 1 : rows_.count();
    uint32_t shown = 0;
    for (int row = 0; row < count; ++row) {
      shown |= *mask.at<const uint8_t>(rows_.batch, rows_.token(row), rows_.head(row), key);
    }
    return shown != 0;
  }

  // Lane n gets the slot of the warp's key n.
  OF_DEVICE KeySlot locate(int32_t block) {
    if (block >= segment_.blocks.end) return {};
    const int lane = kSkipsPadding ? ptx::fresh_lane() : tile::lane();  // or it would spill
    const int32_t key = first_key(block) + lane;
    if (lane >= kSpec.columns || !segment_.keys.contains(key)) return {};
    KeySlot slot = locate_key(problem_, segment_.sequence.keys, key);
    const bool shown = !is_masked() || is_shown(key);
    spoiled_ = spoiled_ || (shown && !slot.valid);
    slot.valid &= shown;
    return slot;
  }

  // Up to eight lanes copy 128 bytes of a row together. `find(row)` gives the row's first byte, and
  // how many it has.
  struct Source {
    const unsigned char* bytes;
    int size;
  };
  template <int kColumns, typename Find>
  OF_DEVICE static void copy_found_rows(uint32_t target, Find find) {
    constexpr int kPieces = kColumns * L::kElementBytes / 16;
    constexpr int kLanes = min_of(kPieces, 8);
    // Whole lines gain 30% for rows of 64 bytes, but lose 12% for those that straddle lines.
    constexpr bool kWholeLine = kLanes < 8;
    const int part = tile::lane() % kLanes;
    const int first_byte = 16 * (slice() * kPieces + part);
    constexpr int kPasses = kSpec.columns * kLanes / 32;
    // Loads that the warp waits for overlap only if no shuffle of `find` comes between them.
    constexpr bool kFindsFirst = kSpec.stages == 1;
    Source found[kPasses];
    OF_UNROLL
    for (int n = 0; kFindsFirst && n < kPasses; ++n) {
      found[n] = find(n * (32 / kLanes) + tile::lane() / kLanes);
    }
    OF_UNROLL
    for (int n = 0; n < kPasses; ++n) {
      const int row = n * (32 / kLanes) + tile::lane() / kLanes;
      const Source source = kFindsFirst ? found[n] : find(row);
      OF_UNROLL
      for (int byte = 0; byte < 16 * kPieces; byte += 16 * kLanes) {
        ptx::copy_async_once<kWholeLine>(target + TileOf<kColumns>::offset(row, 16 * part) + byte,
                                         source.bytes + first_byte + byte,
                                         first_byte + byte < source.size);
      }
    }
  }

  template <int kColumns>
  OF_DEVICE void copy_rows(uint32_t target, const Tensor& tensor, int32_t columns,
                           const KeySlot& slot, uint32_t present) const {
    const int64_t own_offset =
        tensor.offset(slot.entry, slot.row, rows_.kv_head) * L::kElementBytes;
    copy_found_rows<kColumns>(target, [&](int row) {
      return Source{static_cast<const unsigned char*>(tensor.data) + ptx::shuffle(own_offset, row),
                    (present >> row & 1U) != 0 ? columns * L::kElementBytes : 0};
    });
  }

  template <int kColumns>
  OF_DEVICE void copy_adjacent_rows(uint32_t target, const Tensor& tensor, int32_t key) const {
    const SequenceSpan& span = segment_.sequence.keys;
    const auto* first =
        static_cast<const unsigned char*>(tensor.data) +
        tensor.offset(span.entry, span.start + key, rows_.kv_head) * L::kElementBytes;
    copy_found_rows<kColumns>(target, [&](int row) {
      return Source{first + row * tensor.row_stride * L::kElementBytes, INT32_MAX};
    });
  }

  const Problem& problem_;
  const Segment& segment_;
  const PackGqaRows& rows_;
  bool whole_rows_;  // rows are evenly spaced, and fill the tile
  bool spoiled_ = false;
  KeySlot next_slot_{};  // in the next block to fetch, if it looks ahead
};

}  // namespace oneflash::decode
