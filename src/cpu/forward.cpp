// The forward pass. A task takes a block of lanes through the key blocks that they see, so that
// each key block is packed once for several tiles.
#include <algorithm>
#include <cmath>
#include <span>

#include "cpu/append.h"
#include "cpu/backend.h"
#include "cpu/factors.h"
#include "cpu/scores.h"
#include "cpu/tangent.h"
#include "cpu/thread_count.h"
#include "cpu/unused_rows.h"

namespace oneflash::cpu {
namespace {

// A unit with few lanes and many keys splits its keys among tasks too. How it does so depends on
// nothing but the sequence, so that no bit depends on the threads or on the rest of the batch.
struct Splits {
  static constexpr int64_t kMostLanes = 256;
  static constexpr int32_t kMostSplits = 64;
  static constexpr int32_t kLeastBlocks = 4;
  static constexpr int32_t kLanesABlock = 8;  // keeps the partial results small beside the keys

  Range blocks;
  int32_t blocks_each;
  int32_t count = 1;

  Splits(const Problem& problem, const Unit& unit)
      : blocks(blocks_touching(unit.keys_seen(), kKeyBlock)), blocks_each(blocks.size()) {
    if (unit.lanes() > kMostLanes || blocks.empty() || problem.finds_max_scores) return;
    blocks_each = std::max({kLeastBlocks, static_cast<int32_t>(unit.lanes()) / kLanesABlock,
                            ceil_div(blocks.size(), kMostSplits)});
    count = ceil_div(blocks.size(), blocks_each);
  }

  Range blocks_of(int32_t split) const {
    const int32_t first = blocks.begin + split * blocks_each;
    return overlap(blocks, {first, first + blocks_each});
  }
};

struct ForwardUnit : Unit {
  Splits splits;
  Counter tasks;
  std::atomic<int64_t> unfinished;
  // With splits: for each of them and each lane, the weighted values, their maximum score and sum.
  Buffer partials;
  int32_t pitch;

  ForwardUnit(const Problem& problem, int64_t index, int32_t block_lanes)
      : Unit(problem, index),
        splits(problem, *this),
        tasks(ceil_div<int64_t>(lanes(), block_lanes) * splits.count),
        unfinished(tasks.remaining()),
        pitch(pitch_for(problem.value_dim)) {
    if (splits.count > 1) partials = Buffer(splits.count * lanes() * pitch * sizeof(float));
  }

  float* partial_values(int32_t split, int64_t lane) const {
    return partials.as<float>() + (split * lanes() + lane) * pitch;
  }
  float& partial_maximum(int32_t split, int64_t lane) const {
    return partial_values(split, lane)[pitch - 2];
  }
  float& partial_sum(int32_t split, int64_t lane) const {
    return partial_values(split, lane)[pitch - 1];
  }
};

struct Tile {
  Lanes lanes;
  Softmax softmax;
  Matrix query_buffer;
  Matrix qv_buffer;
  Matrix weighted;  // a row for each value feature
  Operand queries;
  Operand qv;
};

class ForwardWorker {
 public:
  ForwardWorker(const Problem& problem, const Kernels& kernels, int32_t block_lanes)
      : problem_(problem),
        kernels_(kernels),
        factors_(kernels, problem.out.dtype == DType::kBF16),
        block_lanes_(block_lanes),
        options_(problem, kernels, scratch_),
        tiles_(scratch_.array<Tile>(block_lanes / kLanes)),
        scores_(scratch_.matrix(kKeyBlock, kLanes)),
        weight_buffer_(scratch_.matrix(kKeyBlock, kLanes)),
        queries_(scratch_.matrix(kLanes, problem.head_dim)),
        qv_(scratch_.matrix(kLanes, problem.value_dim)),
        results_(scratch_.matrix(kLanes, problem.value_dim)),
        keys_(scratch_.matrix(kKeyBlock, problem.head_dim)),
        key_buffer_(scratch_.matrix(kKeyBlock, problem.head_dim)),
        values_(scratch_.matrix(kKeyBlock, problem.value_dim)),
        value_buffer_(scratch_.matrix(kKeyBlock, problem.value_dim)),
        qv_value_buffer_(scratch_.matrix(kKeyBlock, problem.value_dim)) {
    for (Tile& tile : std::span(tiles_, block_lanes / kLanes)) {
      tile.query_buffer = scratch_.matrix(problem.head_dim, kLanes);
      tile.weighted = scratch_.matrix(problem.value_dim, kLanes);
      if (problem.qv.present()) tile.qv_buffer = scratch_.matrix(problem.value_dim, kLanes);
    }
  }

  void run(ForwardUnit& unit, int64_t task) {
    unit_ = &unit;
    const float scale = problem_.scale * descale(problem_.q_descale, unit.batch, unit.kv_head);
    key_scale_ = scale * descale(problem_.k_descale, unit.batch, unit.kv_head);
    qv_scale_ = scale * descale(problem_.v_descale, unit.batch, unit.kv_head);

    const auto split = static_cast<int32_t>(task % unit.splits.count);
    const LaneBlock block = LaneBlock::of(unit, block_lanes_, task / unit.splits.count);
    const Range seen = unit.keys_seen(block.first, block.count);
    const Range key_blocks =
        overlap(overlap(unit.splits.blocks_of(split), blocks_touching(seen, kKeyBlock)),
                blocks_shown(problem_, unit, block));
    const std::span tiles(tiles_, ceil_div(block.count, kLanes));
    int64_t first = block.first;
    for (Tile& tile : tiles) {
      begin_tile(tile, first);
      first += kLanes;
    }
    if (problem_.finds_max_scores) return find_max_scores(tiles, key_blocks, seen);
    const bool streamed = unit.lanes() <= kStreamedLanes;
    if (streamed) {
      attend_streamed(tiles.front(), key_blocks);
    } else {
      attend_packed(tiles, key_blocks, seen);
    }
    first = block.first;
    for (Tile& tile : tiles) {
      if (!streamed) {
        kernels_.transpose(tile.weighted.sized(problem_.value_dim, tile.lanes.count), results_);
      }
      if (unit.splits.count == 1) {
        write_results(tile);
      } else {
        save_partials(tile, split, first);
      }
      first += kLanes;
    }
    if (unit.splits.count > 1 && --unit.unfinished == 0) join_splits();
  }

 private:
  void begin_tile(Tile& tile, int64_t first) {
    const auto count = static_cast<int32_t>(min_of<int64_t>(kLanes, unit_->lanes() - first));
    describe_lanes(problem_, *unit_, first, count, tile.lanes);
    std::ranges::fill(tile.softmax.reference, -kInfinity);
    std::ranges::fill(tile.softmax.sum, 0.0F);
  }

  // Fills `count` rows of queries_, and of qv_.
  void read_queries(const Lanes& lanes, int32_t count) {
    kernels_.widen(list_.of_lanes(problem_.q, problem_.head_dim, *unit_, lanes, count), queries_);
    if (problem_.qv.present()) {
      kernels_.widen(list_.of_lanes(problem_.qv, problem_.value_dim, *unit_, lanes, count), qv_);
    }
    const Append& append = problem_.append;
    for (int32_t lane = 0; append.rotary_dim != 0 && lane < lanes.count; ++lane) {
      const int64_t position = rotary_position(problem_, unit_->batch);
      rotate(append, kernels_,
             position + (append.queries_advance ? unit_->first_query + lanes.query[lane] : 0),
             queries_.row(lane));
    }
  }

  Rows key_rows(RowList& list, Range keys) const {
    return list.of_keys(problem_, problem_.k, problem_.head_dim, *unit_, keys, unit_->keys_seen());
  }

  Rows value_rows(RowList& list, Range keys) const {
    return list.of_keys(problem_, problem_.v, problem_.value_dim, *unit_, keys, unit_->keys_seen());
  }

  // Takes the selected tile from scaled products to weights.
  void weigh(Tile& tile, const Matrix& scores) {
    options_.apply(scores);
    kernels_.softmax_step(scores, tile.softmax);
  }

  void drop(const Matrix& weights) {
    if (problem_.dropout.active()) kernels_.scale(weights, options_.dropout_factors(weights, 1));
  }

  void pack_queries(Tile& tile) {
    const int32_t count = round_up(tile.lanes.count, kLine);
    read_queries(tile.lanes, count);
    tile.queries =
        factors_.right_transposed(queries_.slice(0, count), tile.query_buffer, key_buffer_);
    if (problem_.qv.present()) {
      tile.qv = factors_.right_transposed(qv_.slice(0, count), tile.qv_buffer, value_buffer_);
    }
    clear(tile.weighted);
  }

  struct PackedKeys {
    Range range;
    Operand keys;
    Operand values;
    Operand qv_values;
  };

  PackedKeys pack_keys(Range range) {
    kernels_.widen(key_rows(list_, range), keys_);
    kernels_.widen(value_rows(list_, range), values_);
    const Matrix values = values_.slice(0, range.size());
    return {range, factors_.left(keys_.slice(0, range.size()), key_buffer_),
            factors_.left_transposed(values, value_buffer_),
            problem_.qv.present() ? factors_.left(values, qv_value_buffer_) : Operand{}};
  }

  // For the selected tile, whose first key is number `skipped` of the packed ones.
  void multiply_and_weigh(Tile& tile, const PackedKeys& packed, int32_t skipped,
                          const Matrix& scores) {
    if (!problem_.qv.present() && options_.is_plain(scores) &&
        factors_.multiply_and_weigh(Factors::rows_from(packed.keys, skipped), tile.queries,
                                    key_scale_, tile.softmax, scores)) {
      return;
    }
    multiply(tile, packed, skipped, scores);
    weigh(tile, scores);
  }

  void multiply(const Tile& tile, const PackedKeys& packed, int32_t skipped, const Matrix& scores) {
    factors_.multiply(Factors::rows_from(packed.keys, skipped), tile.queries, key_scale_, nullptr,
                      scores);
    if (problem_.qv.present()) {
      factors_.multiply(Factors::rows_from(packed.qv_values, skipped), tile.qv, qv_scale_,
                        kRetainAll.data(), scores);
    }
  }

  // Calls `visit(tile, packed, skipped, scores)` with each tile selected on each block that it
  // sees.
  template <typename Visit>
  void for_each_block(std::span<Tile> tiles, Range key_blocks, Range seen, Visit visit) {
    for (Tile& tile : tiles) pack_queries(tile);
    for (int32_t block = key_blocks.begin; block < key_blocks.end; ++block) {
      PackedKeys packed{};
      for (Tile& tile : tiles) {
        const Range keys = keys_in_block(block, tile.lanes.seen_by_any);
        if (!options_.select(*unit_, tile.lanes, keys)) continue;
        if (packed.range.empty()) {
          packed = pack_keys(keys_in_block(block, seen));
          factors_.look_ahead(problem_, *unit_, keys_in_block(block + 1, seen));
        }
        visit(tile, packed, keys.begin - packed.range.begin,
              scores_.sized(keys.size(), tile.lanes.count));
      }
    }
  }

  void attend_packed(std::span<Tile> tiles, Range key_blocks, Range seen) {
    for_each_block(
        tiles, key_blocks, seen,
        [&](Tile& tile, const PackedKeys& packed, int32_t skipped, const Matrix& scores) {
          multiply_and_weigh(tile, packed, skipped, scores);
          drop(scores);
          factors_.multiply(factors_.terms(packed.values, skipped, scores.rows),
                            factors_.right(scores, weight_buffer_), 1, tile.softmax.retained,
                            tile.weighted.sized(problem_.value_dim, tile.lanes.count));
        });
  }

  void find_max_scores(std::span<Tile> tiles, Range key_blocks, Range seen) {
    for_each_block(
        tiles, key_blocks, seen,
        [&](Tile& tile, const PackedKeys& packed, int32_t skipped, const Matrix& scores) {
          multiply(tile, packed, skipped, scores);
          options_.apply(scores);
          float* tops = tile.softmax.reference;
          for (int32_t key = 0; key < scores.rows; ++key) {
            std::transform(tops, tops + tile.lanes.count, scores.row(key), tops,
                           [](float top, float score) { return max_or_nan(top, score); });
          }
        });
    for (const Tile& tile : tiles) {
      for (int32_t lane = 0; lane < tile.lanes.count; ++lane) {
        lane_value(problem_.lse, *unit_, tile.lanes, lane) = tile.softmax.reference[lane];
      }
    }
  }

  // The rows themselves if the streaming kernels can read them, or else a copy in `buffer`.
  Rows streamable(const Rows& rows, const Matrix& buffer, RowList& list) const {
    if (rows.column_stride == 1 && rows.columns % kLine == 0) return rows;
    kernels_.widen(rows, buffer);
    return list.of_matrix(buffer.sized(rows.count, round_up(rows.columns, kLine)));
  }

  void attend_streamed(Tile& tile, Range key_blocks) {
    const Lanes& lanes = tile.lanes;
    const Matrix results = results_.slice(0, lanes.count);
    read_queries(lanes, lanes.count);
    clear(results);
    RowList key_list;
    for (int32_t block = key_blocks.begin; block < key_blocks.end; ++block) {
      const Range range = keys_in_block(block, lanes.seen_by_any);
      if (!options_.select(*unit_, lanes, range)) continue;
      const Rows keys = streamable(key_rows(key_list, range), keys_, key_list);
      const Rows values = streamable(value_rows(list_, range), values_, list_);
      const Matrix scores = scores_.sized(range.size(), lanes.count);
      kernels_.stream_keys(keys, values, queries_.slice(0, lanes.count), key_scale_, false, scores);
      if (problem_.qv.present()) {
        kernels_.stream_keys(values, {}, qv_.slice(0, lanes.count), qv_scale_, true, scores);
      }
      weigh(tile, scores);
      drop(scores);
      const Rows next = key_rows(key_list, keys_in_block(block + 1, lanes.seen_by_any));
      kernels_.stream_values(values, next.column_stride == 1 ? next : Rows{}, scores,
                             tile.softmax.retained, results);
    }
  }

  // From the weighted values in results_.
  void write_results(const Tile& tile) {
    const Lanes& lanes = tile.lanes;
    const float scale =
        problem_.dropout.keep_scale * descale(problem_.v_descale, unit_->batch, unit_->kv_head);
    std::array<float, kLanes> factors{};
    for (int32_t lane = 0; lane < lanes.count; ++lane) {
      const LaneResult result = finish_lane(problem_, kernels_, lanes, tile.softmax, lane);
      factors[lane] = scale * result.normaliser;
      // Another lane's key may have left a NaN.
      if (tile.softmax.sum[lane] == 0) clear(results_.slice(lane, 1));
      if (problem_.lse.present()) lane_value(problem_.lse, *unit_, lanes, lane) = result.lse;
    }
    kernels_.scale_rows(results_.slice(0, lanes.count), factors.data());
    kernels_.narrow(results_,
                    list_.of_lanes(problem_.out, problem_.value_dim, *unit_, lanes, lanes.count));
  }

  void save_partials(const Tile& tile, int32_t split, int64_t first) const {
    for (int32_t lane = 0; lane < tile.lanes.count; ++lane) {
      std::copy_n(results_.row(lane), problem_.value_dim,
                  unit_->partial_values(split, first + lane));
      unit_->partial_maximum(split, first + lane) = tile.softmax.reference[lane];
      unit_->partial_sum(split, first + lane) = tile.softmax.sum[lane];
    }
  }

  void join_splits() {
    Tile& tile = *tiles_;
    for (int64_t first = 0; first < unit_->lanes(); first += kLanes) {
      begin_tile(tile, first);
      clear(results_.slice(0, tile.lanes.count));
      for (int32_t lane = 0; lane < tile.lanes.count; ++lane) {
        float& maximum = tile.softmax.reference[lane];
        for (int32_t split = 0; split < unit_->splits.count; ++split) {
          maximum = max_of(maximum, unit_->partial_maximum(split, first + lane));
        }
        for (int32_t split = 0; split < unit_->splits.count; ++split) {
          const float weight = weight_of(unit_->partial_maximum(split, first + lane), maximum);
          tile.softmax.sum[lane] += weight * unit_->partial_sum(split, first + lane);
          add_scaled(unit_->partial_values(split, first + lane), weight, problem_.value_dim,
                     results_.row(lane));
        }
      }
      write_results(tile);
    }
  }

  const Problem& problem_;
  const Kernels& kernels_;
  Factors factors_;
  int32_t block_lanes_;
  Scratch scratch_;
  ScoreOptions options_;
  RowList list_;
  Tile* tiles_;
  Matrix scores_;
  Matrix weight_buffer_;
  Matrix queries_;  // these three have a row for each lane
  Matrix qv_;
  Matrix results_;
  Matrix keys_;
  Matrix key_buffer_;
  Matrix values_;
  Matrix value_buffer_;
  Matrix qv_value_buffer_;

  const ForwardUnit* unit_ = nullptr;
  float key_scale_ = 0;
  float qv_scale_ = 0;
};

}  // namespace

void forward(const Problem& problem, int32_t most_threads, Interrupt& interrupt) {
  const Kernels& kernels = choose_kernels();
  const int32_t threads = threads_for(estimate_work(problem), most_threads);
  if (problem.append.present() && !problem.finds_max_scores) {
    append_to_cache(problem, kernels, most_threads);
  }
  const auto fill = [&](const Tensor& tensor, int32_t columns, float value) {
    fill_unused_rows(kernels, problem.batch, problem.queries, tensor, problem.heads, columns,
                     value);
  };
  fill(problem.out, problem.value_dim, 0);
  fill(problem.lse, 1, problem.empty_lse);
  if (problem.has_tangents) {
    fill(problem.grad.dout, problem.value_dim, 0);
    fill(problem.grad.dlse, 1, 0);
    return attend_with_tangents(problem, most_threads, interrupt);
  }

  const int32_t block_lanes =
      choose_block_lanes(problem, problem.head_dim + problem.value_dim, threads);
  Schedule<ForwardUnit> schedule(problem, block_lanes);
  run_on_threads(threads, [&] {
    ForwardWorker worker(problem, kernels, block_lanes);
    schedule.drain(interrupt, [&](ForwardUnit& unit, int64_t task) { worker.run(unit, task); });
  });
}

}  // namespace oneflash::cpu
