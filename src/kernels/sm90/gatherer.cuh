// Loads paged keys or values row by row with cp.async, for pages that are too small for TMA. K and
// V each have a producer warp.
#pragma once

#include "kernels/ptx/copy.cuh"
#include "kernels/sm90/planner.cuh"

namespace oneflash::sm90 {

// `kWhich` is kQk or kVdo.
template <KernelSpec kSpec, int kWhich>
class Gatherer {
 public:
  using L = Layout<kSpec>;

  OF_DEVICE Gatherer(const Params& params, typename L::Shared& shared)
      : problem_(params.problem), page_rows_(params.page_rows), shared_(shared) {}

  // Keys that the tile does not see are not looked up, and become zeros.
  OF_DEVICE void load_block(const Tile& tile, Block block, int32_t head) {
    const Tensor& tensor = kWhich == kQk ? problem_.k : problem_.v;
    uint32_t rows[kKeysPerLane];
    const bool spoiled = problem_.cache.block_table.dtype == DType::kI32
                             ? look_up<int32_t>(tile, block.column, tensor, rows)
                             : look_up<int64_t>(tile, block.column, tensor, rows);
    finish();  // the block before, whose copies ran beside the look-up
    ptx::barrier_wait(pipeline().empty[state_.stage], state_.empty_parity());
    if constexpr (kWhich == kQk) {
      if (ptx::any(spoiled)) block.flags |= Block::kSpoiled;
      if (ptx::elect_one()) shared_.blocks[state_.stage] = block;
    }
    copy_rows(rows, reinterpret_cast<const tile::Words4*>(tensor.at<const uint16_t>(0, 0, head)));
    pending_ = state_.stage;
    state_.advance();
  }

  // Publishes the latest block. Call it after the last.
  OF_DEVICE void finish() const {
    ptx::copy_wait<0>();
    if (pending_ != kNoStage) publish(pending_);
  }

 private:
  using Target = std::conditional_t<kWhich == kQk, typename L::StreamedQk, typename L::StreamedVdo>;
  static constexpr int kStages = kWhich == kQk ? kSpec.stages : L::kVdoStages;
  static constexpr int kKeysPerLane = kSpec.columns / 32;
  static constexpr uint32_t kNoRow = ~0U;
  static constexpr uint32_t kNoStage = ~0U;
  static_assert(kSpec.columns % 32 == 0 && L::kElementBytes == 2);

  OF_DEVICE auto& pipeline() const {
    if constexpr (kWhich == kQk) {
      return shared_.qk_pipeline;
    } else {
      return shared_.vdo_pipeline;
    }
  }

  // Finds the lane's rows, with all its reads of the table under way at once. Returns whether a
  // page does not exist.
  template <typename Index>
  OF_DEVICE bool look_up(const Tile& tile, int32_t column, const Tensor& tensor,
                         uint32_t (&rows)[kKeysPerLane]) const {
    const IndexArray& table = problem_.cache.block_table;
    const SequenceSpan& span = tile.item.sequence.keys;
    const Index* entries = static_cast<const Index*>(table.data) + span.entry * table.stride;
    const Range seen = tile.seen;
    const int32_t first = column + tile::lane();
    Index pages[kKeysPerLane];
    OF_UNROLL
    for (int n = 0; n < kKeysPerLane; ++n) {
      const int32_t row = span.start + first + 32 * n;
      const int32_t page = page_rows_.quotient(row);
      rows[n] = row - page * page_rows_.value();
      pages[n] = seen.contains(first + 32 * n) ? entries[page * table.column_stride] : -1;
    }
    bool spoiled = false;
    OF_UNROLL
    for (int n = 0; n < kKeysPerLane; ++n) {
      const KeySlot slot = slot_in_page(problem_, pages[n], static_cast<int32_t>(rows[n]));
      spoiled |= !slot.valid && seen.contains(first + 32 * n);
      rows[n] = slot.valid ? slot.entry * static_cast<uint32_t>(tensor.batch_stride / 8) +
                                 slot.row * static_cast<uint32_t>(tensor.row_stride / 8)
                           : kNoRow;
    }
    return spoiled;
  }

  // Eight lanes take a row. `rows` count pieces of 16 bytes from `base`.
  OF_DEVICE void copy_rows(const uint32_t (&rows)[kKeysPerLane], const tile::Words4* base) const {
    const int lane = ptx::fresh_lane();
    const int32_t room = (kWhich == kQk ? problem_.head_dim : problem_.value_dim) - lane % 8 * 8;
    const uint32_t stage = kWhich == kQk ? ptx::shared_address(&shared_.qk[state_.stage])
                                         : ptx::shared_address(&shared_.vdo[state_.stage]);
    const uint32_t even = stage + Target::offset(lane / 8, lane % 8 * 16);
    OF_UNROLL
    for (int pass = 0; pass < kSpec.columns / 4; ++pass) {
      const uint32_t row = ptx::shuffle(rows[pass / 8], pass % 8 * 4 + lane / 8);
      const uint32_t target = (even ^ pass % 2 * 64) + pass * 4 * tile::kPanelWidth;
      OF_UNROLL
      for (int panel = 0; panel < Target::kPanels; ++panel) {
        ptx::copy_async(target + panel * Target::kPanelBytes, base + lane % 8 + row + 8 * panel,
                        row != kNoRow && 64 * panel < room);
      }
    }
    ptx::copy_commit();
  }

  OF_DEVICE void publish(uint32_t stage) const {
    ptx::fence_async_shared();  // wgmma will read what cp.async wrote
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::barrier_arrive(pipeline().full[stage]);
  }

  const Problem& problem_;
  const Divisor& page_rows_;
  typename L::Shared& shared_;
  tile::PipelineState<kStages> state_;
  uint32_t pending_ = kNoStage;
};

}  // namespace oneflash::sm90
