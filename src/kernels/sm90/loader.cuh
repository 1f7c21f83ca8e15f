// The producer warp that streams each tile's blocks into the pipelines. It alone decides which
// blocks a tile has, and tells the consumers with each one. A tile that sees nothing gets one empty
// block.
#pragma once

#include "kernels/attention/gradient.cuh"
#include "kernels/attention/mean_key.cuh"
#include "kernels/attention/walk.cuh"
#include "kernels/sm90/gatherer.cuh"

namespace oneflash::sm90 {

// Calls `load(block, length, head)` for each block of a tile. `length` is that of the streamed
// side.
template <KernelSpec kSpec, bool kAsksForNextTile, typename Load>
OF_DEVICE void for_each_block(const Problem& problem, typename Layout<kSpec>::Shared& shared,
                              const Tile& tile, Load load) {
  constexpr bool kByKeys = kSpec.rows_are_keys();
  // A split may have no keys although its queries see some. Its empty block lies past them all.
  constexpr int32_t kEmptyColumn = kSpec.split_kv ? kMaxSequence : 0;
  auto walk = attention::Walk<kSpec>::over(problem, tile.item, tile.seen);
  const bool sees_any = walk.advance(problem, tile.item);
  const int32_t length = sees_any ? tile.item.rows(!kByKeys).length : 0;
  const int32_t kv_head = kByKeys ? 0 : tile.item.head / problem.group;
  bool asked = !kAsksForNextTile;
  for (bool more = true; more;) {
    Block block{sees_any ? walk.block * kSpec.columns : kEmptyColumn, walk.head,
                sees_any ? walk.mask_state : TileMask::kHidden, 0};
    more = sees_any && walk.advance(problem, tile.item);
    if (!more) block.flags |= Block::kLast;
    if (!asked && (!more || walk.nears_end(problem))) {
      asked = true;
      if (ptx::elect_one()) ptx::barrier_arrive(shared.tile_wanted);
    }
    load(block, length, kByKeys ? block.head : kv_head);
  }
}

// What a warp runs in place of the Loader, for K or for V.
template <KernelSpec kSpec, int kWhich>
OF_DEVICE void gather_tiles(const Params& params, typename Layout<kSpec>::Shared& shared) {
  Gatherer<kSpec, kWhich> gatherer(params, shared);
  for (uint32_t count = 0;; ++count) {
    const Tile& tile = announced_tile<kSpec>(shared, count);
    if (!ptx::any(tile.exists)) return gatherer.finish();
    for_each_block<kSpec, kWhich == kQk>(params.problem, shared, tile,
                                         [&](const Block& block, int32_t /*length*/, int32_t head) {
                                           gatherer.load_block(tile, block, head);
                                         });
  }
}

template <KernelSpec kSpec>
class Loader {
 public:
  using L = Layout<kSpec>;

  // The whole warp runs it.
  OF_DEVICE static void run(const Params& params, typename L::Shared& shared) {
    Loader loader{params, shared};
    for (uint32_t count = 0;; ++count) {
      const Tile& tile = announced_tile<kSpec>(shared, count);
      if (!loader.begin(tile)) return;
      if (can_make_delta(kSpec) && params.makes_delta) loader.load_out(tile.item);
      // Tiles of queries may be short, so theirs is looked up once the next tile has been asked
      // for.
      const auto look_up = [&](int32_t kv_head) {
        return kSpec.has(Feature::kMeanKey) &&
               attention::has_mean_key(params.problem, tile.item.batch, kv_head);
      };
      bool is_known = kByKeys;
      bool has_mean_key = kByKeys && look_up(tile.resident_head);
      for_each_block<kSpec, true>(params.problem, shared, tile,
                                  [&](Block block, int32_t length, int32_t head) {
                                    if (!is_known) has_mean_key = look_up(head);
                                    is_known = true;
                                    if (has_mean_key) block.flags |= Block::kMeanKey;
                                    loader.load_block(tile, block, length, head);
                                  });
    }
  }

  // Each page is a copy of its own, and one warp cannot issue those of both K and V in a step's
  // time. So a second runs this.
  OF_DEVICE static void run_for_paged_values(const Params& params, typename L::Shared& shared) {
    Loader loader{params, shared};
    for (uint32_t count = 0;; ++count) {
      const Tile& tile = announced_tile<kSpec>(shared, count);
      if (!loader.begin(tile)) return;
      for_each_block<kSpec, false>(
          params.problem, shared, tile, [&](Block block, int32_t length, int32_t head) {
            loader.load_vdo(loader.page_box(tile, block, length), head, ptx::elect_one());
          });
    }
  }

 private:
  static constexpr bool kByKeys = kSpec.rows_are_keys();
  static constexpr int kStatsPerLane = ceil_div(kSpec.columns, 32);
  static constexpr int kKeysPerLane = kByKeys ? kSpec.rows / 32 : kStatsPerLane;

  OF_DEVICE Loader(const Params& params, typename L::Shared& shared)
      : params_(params), shared_(shared) {}

  // Returns false after the last tile.
  OF_DEVICE bool begin(const Tile& tile) {
    leaves_first_ =
        L::kForward && ptx::any(tile.item.sequence.queries.length <= params_.most_queries_in_step);
    return ptx::any(tile.exists);
  }

  // The rows that one lane copies.
  struct Box {
    bool exists;
    int32_t entry;
    int32_t start;
    int32_t length;
    int32_t row;
    uint32_t offset;  // in each panel
  };

  // A lane for each warpgroup. One whose rows lie before the sequence gets the first rows.
  OF_DEVICE void load_out(const WorkItem& item) {
    const SequenceSpan& span = item.sequence.queries;
    const int32_t first = tile::lane() * kWarpgroupRows;
    const Box box{first < kSpec.rows,
                  span.entry,
                  span.start,
                  span.length,
                  max_of(item.row + first, 0),
                  static_cast<uint32_t>(first * tile::kPanelWidth)};
    ptx::barrier_wait(shared_.qk_pipeline.empty[qk_.stage], qk_.empty_parity());
    fill<2>(shared_.qk[qk_.stage], shared_.qk_pipeline.full[qk_.stage], params_.mapped(kOutMap),
            box, item.head, ptx::elect_one());
    qk_.advance();
  }

  // Each lane takes a piece of one page, addressed as a sequence of its own. Pages that the tile
  // does not see are not looked up.
  OF_DEVICE Box page_box(const Tile& tile, Block& block, int32_t length) const {
    const int32_t rows = params_.page_box_rows;
    const int32_t first = tile::lane() * rows;
    const int32_t key = block.column + first;
    Box box{first < kSpec.columns, 0, 0, 0, 0, static_cast<uint32_t>(first * tile::kPanelWidth)};
    bool spoiled = false;
    if (box.exists && key < min_of(length, tile.seen.end) && key + rows > tile.seen.begin) {
      const SequenceSpan& span = tile.item.sequence.keys;
      const int32_t page = params_.page_rows.quotient(span.start + key);
      const KeySlot slot =
          slot_in_page(params_.problem, params_.problem.cache.block_table(span.entry, page),
                       span.start + key - page * params_.page_rows.value());
      spoiled = !slot.valid;
      box.entry = slot.entry;
      box.start = slot.row;
      box.length = slot.valid ? min_of(rows, length - key) : 0;
    }
    if (ptx::any(spoiled)) block.flags |= Block::kSpoiled;
    return box;
  }

  OF_DEVICE void read_key_bias(const WorkItem& item, const Block& block, int32_t length,
                               uint32_t (&bits)[kKeysPerLane]) const {
    const Tensor& bias = params_.problem.bias;
    const int32_t key = (kByKeys ? item.row : block.column) + tile::lane();
    const int64_t first = bias.offset(item.batch, 0, block.head, key);
    if (kByKeys) length = item.sequence.keys.length;
    OF_UNROLL
    for (int n = 0; n < kKeysPerLane; ++n) {
      bits[n] =
          key + 32 * n < length ? tile::load_bits(bias, first + 32 * n * bias.column_stride) : 0;
    }
  }

  // Where rows are keys, a consumer needs only two values, and finds them in L1.
  OF_DEVICE void stage_key_bias(const uint32_t (&bits)[kKeysPerLane], Block& block) {
    bool adds = false;
    OF_UNROLL
    for (int n = 0; n < kKeysPerLane; ++n) {
      const float value = tile::value_of_bits(bits[n], params_.problem.bias.dtype);
      adds |= value != 0.0F;
      if constexpr (L::kStagesKeyBias) {
        shared_.key_bias.values[bias_stage_][attention::ColumnStats::slot(tile::lane()) + 32 * n] =
            value;
      }
    }
    if (!ptx::any(adds)) block.flags |= Block::kZeroBias;
    if constexpr (!L::kStagesKeyBias) return;
    block.flags |= bias_stage_ << Block::kKeyBiasShift;
    bias_stage_ = bias_stage_ + 1 == L::kKeyBiasStages ? 0 : bias_stage_ + 1;
  }

  OF_DEVICE void read_stats(const SequenceSpan& span, const Block& block, int32_t length,
                            int32_t head, float (&lse)[kStatsPerLane],
                            float (&delta)[kStatsPerLane]) const {
    const Problem& problem = params_.problem;
    const int32_t query = block.column + tile::lane();
    const float* lses = problem.lse.at<const float>(span.entry, span.start + query, head);
    const float* deltas = problem.grad.delta.at<const float>(span.entry, span.start + query, head);
    OF_UNROLL
    for (int n = 0; n < kStatsPerLane; ++n) {
      const bool exists = query + 32 * n < length;
      lse[n] = exists ? lses[32 * n * problem.lse.row_stride] : kInfinity;
      delta[n] = exists && kSpec.dk ? deltas[32 * n * problem.grad.delta.row_stride] : 0.0F;
    }
  }

  OF_DEVICE void stage_stats(const float (&lse)[kStatsPerLane], const float (&delta)[kStatsPerLane],
                             Block& block) {
    bool huge = false;
    OF_UNROLL
    for (int n = 0; n < kStatsPerLane; ++n) {
      if (tile::lane() + 32 * n >= kSpec.columns) continue;
      const int slot = attention::ColumnStats::slot(tile::lane()) + 32 * n;
      const float lse_log2 = attention::lse_log2_of(lse[n]);
      huge = huge || attention::is_huge(lse_log2);
      shared_.stats[qk_.stage].lses[slot] = lse_log2;
      shared_.stats[qk_.stage].deltas[slot] = delta[n];
    }
    if (ptx::any(huge)) block.flags |= Block::kHuge;
  }

  // The consumers read them between their turns. A lane takes two queries at a time.
  OF_DEVICE void prefetch_mask_bits(const Block& block) const {
    OF_UNROLL
    for (int query = 0; query < (kByKeys ? kSpec.columns : kSpec.rows); query += 64) {
      ptx::prefetch_to_l1(ptx::shared_address(shared_.discarded),
                          tile_bits(params_.problem.tile_mask, block.mask_state,
                                    (kByKeys ? block.column : 0) + query + 2 * ptx::fresh_lane()));
    }
  }

  OF_DEVICE void load_block(const Tile& tile, Block block, int32_t length, int32_t head) {
    const Problem& problem = params_.problem;
    const SequenceSpan& span = tile.item.rows(!kByKeys);
    const bool elected = ptx::elect_one();
    Box box{
        elected, span.entry, span.start, length, kSpec.split_kv && length == 0 ? 0 : block.column,
        0};
    const bool paged = kSpec.has(Feature::kPaged) && problem.cache.paged();
    if (paged) box = page_box(tile, block, length);

    if (kSpec.has(Feature::kDropout) && problem.dropout.active()) {
      block.dropout = DropoutStream::of(problem.dropout, tile.item.batch, block.head);
    }

    // Read before the wait, which then hides the latency.
    float lse[kStatsPerLane];
    float delta[kStatsPerLane];
    if constexpr (kByKeys) read_stats(span, block, length, head, lse, delta);
    const bool stages_bias = L::kReadsKeyBias && problem.bias_is_per_key();
    uint32_t bias[kKeysPerLane];
    if (stages_bias) read_key_bias(tile.item, block, length, bias);

    ptx::barrier_wait(shared_.qk_pipeline.empty[qk_.stage], qk_.empty_parity());
    if (stages_bias) stage_key_bias(bias, block);
    if constexpr (kByKeys) stage_stats(lse, delta, block);
    if (elected) shared_.blocks[qk_.stage] = block;
    if (kSpec.has(Feature::kBlockMask) && block.mask_state >= TileMask::kFirstPartial) {
      prefetch_mask_bits(block);
    }
    uint64_t& full = shared_.qk_pipeline.full[qk_.stage];
    fill<L::kElementBytes>(shared_.qk[qk_.stage], full,
                           params_.mapped(kStreamedMap + operand_for<kSpec>(kQk)), box, head,
                           elected, kSpec.streams_bias ? L::BiasTile::kBytes : 0);
    if constexpr (kSpec.streams_bias) {
      const BoxOrigin at{kByKeys ? tile.item.row : block.column,
                         kByKeys ? block.column : tile.item.row, block.head, tile.item.batch, 0};
      if (elected) {
        load_panels<typename L::BiasTile, 2>(ptx::shared_address(&shared_.bias[qk_.stage]),
                                             params_.maps[kBiasMap], at, full,
                                             ptx::Eviction::kNormal);
      }
    }
    qk_.advance();

    if constexpr (L::kFp8Pv) {
      // An empty block is out of range, and so all zeros.
      box = {elected,
             tile.value_block + block.column / kSpec.columns,
             0,
             0,
             length == 0 ? kSpec.value_dim : 0,
             0};
    }
    if (!paged) load_vdo(box, head, elected);
  }

  OF_DEVICE void load_vdo(const Box& box, int32_t head, bool elected) {
    ptx::barrier_wait(shared_.vdo_pipeline.empty[vdo_.stage], vdo_.empty_parity());
    fill<bytes_of(L::kSumType)>(shared_.vdo[vdo_.stage], shared_.vdo_pipeline.full[vdo_.stage],
                                params_.mapped(kStreamedMap + operand_for<kSpec>(kVdo)), box, head,
                                elected);
    vdo_.advance();
  }

  template <int kElementBytes, typename Target>
  OF_DEVICE void fill(Target& target, uint64_t& full, const MappedTensor& tensor, const Box& box,
                      int32_t head, bool elected, uint32_t further_bytes = 0) const {
    ptx::sync_warp();  // the arrival publishes what every lane has written
    if (elected) ptx::barrier_arrive_expecting(full, Target::kBytes + further_bytes);
    if (!box.exists) return;
    BoxOrigin at = tensor.addressing.origin(box.entry, box.start, box.length, head);
    at.row += box.row;
    load_panels<Target, kElementBytes>(
        ptx::shared_address(&target) + box.offset, tensor.map, at, full,
        leaves_first_ ? ptx::Eviction::kFirst : ptx::Eviction::kNormal);
  }

  const Params& params_;
  typename L::Shared& shared_;
  tile::PipelineState<kSpec.stages> qk_;
  tile::PipelineState<L::kVdoStages> vdo_;
  uint32_t bias_stage_ = 0;
  bool leaves_first_ = false;  // what the tile streams is the first to leave L2
};

}  // namespace oneflash::sm90
