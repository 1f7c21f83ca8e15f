#include "cpu/tangent.h"

#include <algorithm>
#include <span>

#include "cpu/factors.h"
#include "cpu/scores.h"
#include "cpu/thread_count.h"

namespace oneflash::cpu {
namespace {

struct TangentUnit : Unit {
  Counter tasks;

  TangentUnit(const Problem& problem, int64_t index, int32_t block_lanes)
      : Unit(problem, index), tasks(ceil_div<int64_t>(lanes(), block_lanes)) {}
};

// Of each pair below, the second is the tangent of the first.
struct TangentTile {
  Lanes lanes;
  Softmax softmax;
  alignas(64) float moved_sum[kLanes];  // of P * S'
  Matrix query_buffers[2];
  Operand queries[2];
  Matrix weighted[2];  // a row for each value feature
};

class TangentWorker {
 public:
  TangentWorker(const Problem& problem, const Kernels& kernels, int32_t block_lanes)
      : problem_(problem),
        kernels_(kernels),
        factors_(kernels, false),
        block_lanes_(block_lanes),
        options_(problem, kernels, scratch_),
        tiles_(scratch_.array<TangentTile>(block_lanes / kLanes)),
        slopes_(scratch_.matrix(kKeyBlock, kLanes)),
        weight_buffer_(scratch_.matrix(kKeyBlock, kLanes)),
        queries_(scratch_.matrix(kLanes, problem.head_dim)) {
    for (int n = 0; n < 2; ++n) {
      scores_[n] = scratch_.matrix(kKeyBlock, kLanes);
      results_[n] = scratch_.matrix(kLanes, problem.value_dim);
      keys_[n] = {scratch_.matrix(kKeyBlock, problem.head_dim),
                  scratch_.matrix(kKeyBlock, problem.head_dim)};
      values_[n] = {scratch_.matrix(kKeyBlock, problem.value_dim),
                    scratch_.matrix(kKeyBlock, problem.value_dim)};
      for (TangentTile& tile : std::span(tiles_, block_lanes / kLanes)) {
        tile.query_buffers[n] = scratch_.matrix(problem.head_dim, kLanes);
        tile.weighted[n] = scratch_.matrix(problem.value_dim, kLanes);
      }
    }
  }

  void run(const Unit& unit, int64_t task) {
    unit_ = &unit;
    const LaneBlock block = LaneBlock::of(unit, block_lanes_, task);
    const std::span tiles(tiles_, ceil_div(block.count, kLanes));
    for (int32_t done = 0; TangentTile & tile : tiles) {
      begin_tile(tile, block.first + done, min_of(kLanes, block.count - done));
      done += kLanes;
    }
    const Range seen = unit.keys_seen(block.first, block.count);
    const Range blocks =
        overlap(blocks_touching(seen, kKeyBlock), blocks_shown(problem_, unit, block));
    for (int32_t index = blocks.begin; index < blocks.end; ++index) {
      Range packed{};
      for (TangentTile& tile : tiles) {
        const Range keys = keys_in_block(index, tile.lanes.seen_by_any);
        if (!options_.select(unit, tile.lanes, keys)) continue;
        if (packed.empty()) {
          packed = keys_in_block(index, seen);
          pack_keys(packed);
        }
        add_block(tile, keys.begin - packed.begin, keys.size());
      }
    }
    for (const TangentTile& tile : tiles) write_results(tile);
  }

 private:
  struct Packed {
    Matrix rows;
    Matrix buffer;
    Operand operand;
  };

  void begin_tile(TangentTile& tile, int64_t first, int32_t count) {
    describe_lanes(problem_, *unit_, first, count, tile.lanes);
    std::ranges::fill(tile.softmax.reference, -kInfinity);
    std::ranges::fill(tile.softmax.sum, 0.0F);
    std::ranges::fill(tile.moved_sum, 0.0F);
    const Matrix rows = queries_.slice(0, round_up(count, kLine));
    for (int n = 0; n < 2; ++n) {
      clear(tile.weighted[n]);
      const Tensor& source = n == 0 ? problem_.q : problem_.grad.dq;
      if (!source.present()) continue;
      kernels_.widen(list_.of_lanes(source, rows.columns, *unit_, tile.lanes, rows.rows), rows);
      tile.queries[n] = factors_.right_transposed(rows, tile.query_buffers[n], keys_[0].buffer);
    }
  }

  void pack_keys(Range range) {
    const auto read = [&](const Tensor& tensor, const Packed& target) {
      kernels_.widen(
          list_.of_keys(problem_, tensor, target.rows.columns, *unit_, range, unit_->keys_seen()),
          target.rows);
      return target.rows.slice(0, range.size());
    };
    for (int n = 0; n < 2; ++n) {
      if (const Tensor& k = n == 0 ? problem_.k : problem_.grad.dk; k.present()) {
        keys_[n].operand = factors_.left(read(k, keys_[n]), keys_[n].buffer);
      }
      if (const Tensor& v = n == 0 ? problem_.v : problem_.grad.dv; v.present()) {
        values_[n].operand = factors_.left_transposed(read(v, values_[n]), values_[n].buffer);
      }
    }
  }

  // For the selected tile, whose `count` keys start at number `skipped` of the packed ones.
  void add_block(TangentTile& tile, int32_t skipped, int32_t count) {
    const Gradients& tangent = problem_.grad;
    const Matrix scores = scores_[0].sized(count, tile.lanes.count);
    const Matrix moved = scores_[1].sized(count, tile.lanes.count);
    const auto multiply = [&](int key, int query, const float* retained, const Matrix& result) {
      factors_.multiply(Factors::rows_from(keys_[key].operand, skipped), tile.queries[query],
                        problem_.scale, retained, result);
    };
    multiply(0, 0, nullptr, scores);
    clear(moved);
    if (tangent.dq.present()) multiply(0, 1, nullptr, moved);
    if (tangent.dk.present()) multiply(1, 0, kRetainAll.data(), moved);
    options_.apply(scores, &slopes_);
    if (score_mods_of(problem_).has_any(kSlopedScoreMods)) kernels_.scale(moved, slopes_);
    if (tangent.dbias.present()) options_.add_term(moved, tangent.dbias);

    kernels_.softmax_step(scores, tile.softmax);
    const float* retained = tile.softmax.retained;
    for (int32_t lane = 0; lane < tile.lanes.count; ++lane) tile.moved_sum[lane] *= retained[lane];
    kernels_.add_lane_products(scores, moved, tile.moved_sum);
    if (problem_.dropout.active()) kernels_.scale(scores, options_.dropout_factors(scores, 1));
    kernels_.scale(moved, scores);

    const auto weigh = [&](int value, const Matrix& weights, const float* kept, int result) {
      factors_.multiply(factors_.terms(values_[value].operand, skipped, count),
                        factors_.right(weights, weight_buffer_), 1, kept,
                        tile.weighted[result].sized(problem_.value_dim, tile.lanes.count));
    };
    weigh(0, scores, retained, 0);
    weigh(0, moved, retained, 1);
    if (tangent.dv.present()) weigh(1, scores, kRetainAll.data(), 1);
  }

  void write_results(const TangentTile& tile) {
    const Lanes& lanes = tile.lanes;
    const Gradients& tangent = problem_.grad;
    for (int n = 0; n < 2; ++n) {
      kernels_.transpose(tile.weighted[n].sized(problem_.value_dim, lanes.count), results_[n]);
    }
    std::array<float, kLanes> factors{};
    for (int32_t lane = 0; lane < lanes.count; ++lane) {
      const LaneResult result = finish_lane(problem_, kernels_, lanes, tile.softmax, lane);
      const float sum = tile.softmax.sum[lane];
      float moved_lse = sum == 0 ? 0 : tile.moved_sum[lane] * result.normaliser;
      if (tangent.dsinks.present() && !std::isinf(result.lse)) {
        moved_lse +=
            (1 - sum * result.normaliser) *
            read_element(kernels_, tangent.dsinks, address(tangent.dsinks, 0, 0, lanes.head[lane]));
      }
      factors[lane] = problem_.dropout.keep_scale * result.normaliser;
      add_scaled(results_[0].row(lane), -moved_lse, problem_.value_dim, results_[1].row(lane));
      for (int n = 0; sum == 0 && n < 2; ++n) clear(results_[n].slice(lane, 1));
      if (problem_.lse.present()) lane_value(problem_.lse, *unit_, lanes, lane) = result.lse;
      if (tangent.dlse.present()) lane_value(tangent.dlse, *unit_, lanes, lane) = moved_lse;
    }
    for (int n = 0; n < 2; ++n) {
      kernels_.scale_rows(results_[n].slice(0, lanes.count), factors.data());
      kernels_.narrow(results_[n], list_.of_lanes(n == 0 ? problem_.out : tangent.dout,
                                                  problem_.value_dim, *unit_, lanes, lanes.count));
    }
  }

  const Problem& problem_;
  const Kernels& kernels_;
  Factors factors_;
  int32_t block_lanes_;
  Scratch scratch_;
  ScoreOptions options_;
  RowList list_;
  TangentTile* tiles_;
  Matrix slopes_;
  Matrix weight_buffer_;
  Matrix queries_;
  Matrix scores_[2]{};
  Matrix results_[2]{};
  Packed keys_[2]{};
  Packed values_[2]{};
  const Unit* unit_ = nullptr;
};

}  // namespace

void attend_with_tangents(const Problem& problem, int32_t most_threads, Interrupt& interrupt) {
  constexpr double kWorkBesideForward = 3;
  const Kernels& kernels = choose_kernels();
  const int32_t threads = threads_for(estimate_work(problem) * kWorkBesideForward, most_threads);
  const int32_t block_lanes =
      choose_block_lanes(problem, 2 * (problem.head_dim + problem.value_dim), threads);
  Schedule<TangentUnit> schedule(problem, block_lanes);
  run_on_threads(threads, [&] {
    TangentWorker worker(problem, kernels, block_lanes);
    schedule.drain(interrupt,
                   [&](const TangentUnit& unit, int64_t task) { worker.run(unit, task); });
  });
}

}  // namespace oneflash::cpu
