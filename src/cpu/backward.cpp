// The backward pass. As in the forward, a task takes a block of lanes through its key blocks, and
// so owns its dq. The tasks of a unit hand each key block's dk and dv on from one to the next,
// always in the same order, and the last writes them out, or with indices adds them to their keys.
#include <bit>
#include <cmath>
#include <numeric>
#include <span>
#include <thread>
#include <utility>

#include "core/mean_key.h"
#include "cpu/backend.h"
#include "cpu/bias_gradient.h"
#include "cpu/factors.h"
#include "cpu/key_gradient.h"
#include "cpu/scores.h"
#include "cpu/thread_count.h"
#include "cpu/unused_rows.h"

namespace oneflash::cpu {
namespace {

struct BackwardUnit : Unit {
  int32_t block_lanes;
  int64_t task_count;  // with no queries there is still one, to write zeros
  Counter tasks;
  int32_t key_blocks;
  // For each key block: the task whose turn it is, and the sums of those before it.
  std::vector<std::atomic<int64_t>> turns;
  Buffer key_sums;
  Buffer value_sums;

  BackwardUnit(const Problem& problem, int64_t index, int32_t lanes_in_block)
      : Unit(problem, index),
        block_lanes(lanes_in_block),
        task_count(max_of<int64_t>(ceil_div<int64_t>(lanes(), block_lanes), 1)),
        tasks(task_count),
        key_blocks(ceil_div(band.keys, kKeyBlock)),
        turns(task_count > 1 ? key_blocks : 0) {
    if (task_count == 1) return;
    key_sums = Buffer(sizeof(float) * band.keys * pitch_for(problem.head_dim));
    value_sums = Buffer(sizeof(float) * band.keys * pitch_for(problem.value_dim));
  }

  // The key blocks that a task hands on or writes. Both bounds only ever fall from one task to the
  // next, and together the tasks cover every block.
  Range blocks_of(int64_t task) const {
    if (task < 0 || task >= task_count) return {0, 0};
    const LaneBlock block = LaneBlock::of(*this, block_lanes, task);
    const Range seen = keys_seen(block.first, block.count);
    return {task == task_count - 1 ? 0 : seen.begin / kKeyBlock,
            task == 0 ? key_blocks : ceil_div(seen.end, kKeyBlock)};
  }
};

// q or dout, as a factor both ways round.
struct LaneFactors {
  Matrix rows;
  Matrix buffer;
  Matrix transposed_buffer;
  Operand plain;
  Operand transposed;
};

struct Tile {
  Lanes lanes;
  Softmax softmax;  // its references are lse, or plus infinity where the probabilities are zero
  alignas(64) float delta[kLanes];
  alignas(64) float factors[kLanes];  // for P, with `renormalises`
  bool renormalises;
  int32_t width;  // the lanes and their padding
  LaneFactors queries;
  LaneFactors dout;
  Matrix dq;  // a row for each feature
};

// The gradients that tasks of different units add to.
struct SharedGradients {
  BiasGradient dbias;
  KeyGradient dk;
  KeyGradient dv;
};

class BackwardWorker {
 public:
  BackwardWorker(const Problem& problem, const Kernels& kernels, int32_t block_lanes,
                 SharedGradients& shared)
      : problem_(problem),
        kernels_(kernels),
        // Rounding the gradient of the scores would bring back what center_keys cancels.
        factors_(kernels, problem.q.dtype == DType::kBF16 && !problem.center_keys),
        shared_(shared),
        options_(problem, kernels, scratch_),
        tiles_(scratch_.array<Tile>(block_lanes / kLanes)),
        weights_(scratch_.matrix(kKeyBlock, kLanes)),
        gradient_(scratch_.matrix(kKeyBlock, kLanes)),
        derivative_(scratch_.matrix(kKeyBlock, kLanes)),
        tile_buffer_(scratch_.matrix(kKeyBlock, kLanes)),
        by_lane_(
            scratch_.matrix(kLanes, std::max({problem.head_dim, problem.value_dim, kKeyBlock}))),
        keys_(scratch_.matrix(kKeyBlock, problem.head_dim)),
        key_buffer_(scratch_.matrix(kKeyBlock, problem.head_dim)),
        centered_keys_(scratch_.matrix(kKeyBlock, problem.head_dim)),
        transposed_key_buffer_(scratch_.matrix(kKeyBlock, problem.head_dim)),
        values_(scratch_.matrix(kKeyBlock, problem.value_dim)),
        value_buffer_(scratch_.matrix(kKeyBlock, problem.value_dim)),
        dk_(scratch_.matrix(kKeyBlock, problem.head_dim)),
        dv_(scratch_.matrix(kKeyBlock, problem.value_dim)) {
    const auto lane_factors = [&](int32_t features) {
      return LaneFactors{scratch_.matrix(kLanes, features), scratch_.matrix(kLanes, features),
                         scratch_.matrix(features, kLanes)};
    };
    for (Tile& tile : std::span(tiles_, block_lanes / kLanes)) {
      tile.queries = lane_factors(problem.head_dim);
      tile.dout = lane_factors(problem.value_dim);
      tile.dq = scratch_.matrix(problem.head_dim, kLanes);
    }
  }

  // Later tasks wait for this one, so it must not throw.
  void run(BackwardUnit& unit, int64_t task) noexcept {
    unit_ = &unit;
    const LaneBlock block = LaneBlock::of(unit, unit.block_lanes, task);
    active_ = std::span(tiles_, ceil_div(block.count, kLanes));
    seen_ = unit.keys_seen(block.first, block.count);
    int32_t done = 0;
    for (Tile& tile : active_) {
      begin_tile(tile, block.first + done, min_of(kLanes, block.count - done));
      done += kLanes;
    }
    const Range blocks = unit.blocks_of(task);
    const Range shown = overlap(blocks, blocks_shown(problem_, unit, block));
    renormalise(shown);
    if (problem_.subtracts_mean_key) find_mean_key();
    for (int32_t index = shown.begin; problem_.center_keys && index < shown.end; ++index) {
      for_each_tile(index, [&](Tile& tile, Range keys) { add_to_delta(tile, keys); });
    }
    for (Tile& tile : active_) finish_delta(tile);
    for (int32_t index = blocks.begin; index < blocks.end; ++index) {
      if (!shown.contains(index) && pass_on_unchanged(task, index)) continue;
      const int32_t rows =
          min_of(kKeyBlock, round_up(unit.band.keys - index * kKeyBlock, kGranule));
      clear(dk_.slice(0, rows));
      clear(dv_.slice(0, rows));
      for_each_tile(index, [&](Tile& tile, Range keys) { add_gradients(tile, keys); });
      hand_on(task, index);
    }
    for (const Tile& tile : active_) {
      kernels_.transpose(tile.dq.sized(problem_.head_dim, tile.width), by_lane_);
      kernels_.narrow(by_lane_, list_.of_lanes(problem_.grad.dq, problem_.head_dim, unit,
                                               tile.lanes, tile.lanes.count));
    }
  }

 private:
  void read_factors(const Tensor& tensor, const Tile& tile, LaneFactors& factors) {
    const Matrix rows = factors.rows.slice(0, tile.width);
    kernels_.widen(list_.of_lanes(tensor, rows.columns, *unit_, tile.lanes, tile.width), rows);
    factors.plain = factors_.right(rows, factors.buffer);
    factors.transposed = factors_.right_transposed(rows, factors.transposed_buffer, by_lane_);
  }

  void begin_tile(Tile& tile, int64_t first, int32_t count) {
    describe_lanes(problem_, *unit_, first, count, tile.lanes);
    tile.width = round_up(count, kGranule);
    read_factors(problem_.q, tile, tile.queries);
    read_factors(problem_.grad.dout, tile, tile.dout);
    clear(tile.dq);
    tile.renormalises = false;
    std::ranges::fill(tile.softmax.reference, kInfinity);
    std::ranges::fill(tile.softmax.sum, 0.0F);
    std::ranges::fill(tile.delta, 0.0F);
    for (int32_t lane = 0; lane < count; ++lane) {
      const float lse = lane_value(problem_.lse, *unit_, tile.lanes, lane);
      if (!std::isinf(lse)) tile.softmax.reference[lane] = lse;
    }
    if (problem_.center_keys) return;
    kernels_.widen(list_.of_lanes(problem_.out, problem_.value_dim, *unit_, tile.lanes, tile.width),
                   by_lane_);
    kernels_.dot_rows(tile.dout.rows.slice(0, tile.width), by_lane_, tile.delta);
  }

  // A huge lse, as of a row that a bias of -1e9 pads, has lost log(sum) to rounding. P then adds up
  // to the number of keys and not to 1, so it is added up once more and divided by that.
  void renormalise(Range blocks) {
    if (std::ranges::none_of(active_, [&](const Tile& tile) { return has_huge_row(tile); })) return;
    for (Tile& tile : active_) std::ranges::fill(tile.factors, 0.0F);
    for (int32_t index = blocks.begin; index < blocks.end; ++index) {
      for_each_tile(index, [&](Tile& tile, Range keys) {
        for (int32_t key = 0; key < keys.size(); ++key) {
          add_scaled(weights_.row(key), 1, tile.width, tile.factors);
        }
      });
    }
    for (Tile& tile : active_) {
      tile.renormalises = true;
      for (int32_t lane = 0; lane < tile.width; ++lane) {
        const float lse = tile.softmax.reference[lane];
        float sum = tile.factors[lane];
        if (problem_.sinks.present()) {
          sum += std::exp(min_of(read_sink(kernels_, problem_, tile.lanes.head[lane]) - lse, 0.0F));
        }
        // A sum that is further below 1 than rounding explains has keys in another call.
        const bool is_whole = sum > max_of(std::exp(-std::fabs(lse) * 0x1p-21F), 0.25F);
        tile.factors[lane] = is_huge(lse) && is_whole ? 1 / sum : 1;
      }
    }
  }

  static bool is_huge(float lse) { return std::fabs(lse) > 1024 && lse != kInfinity; }

  // Padding usually has no gradient, and its P then does not matter.
  bool has_huge_row(const Tile& tile) const {
    for (int32_t lane = 0; lane < tile.lanes.count; ++lane) {
      if (!is_huge(tile.softmax.reference[lane])) continue;
      const std::span dout(tile.dout.rows.row(lane), problem_.value_dim);
      if (problem_.grad.dlse.present() ||
          std::ranges::any_of(dout, [](float x) { return x != 0; })) {
        return true;
      }
    }
    return false;
  }

  void finish_delta(Tile& tile) const {
    const Gradients& grad = problem_.grad;
    for (int32_t lane = 0; lane < tile.lanes.count; ++lane) {
      float& delta = tile.delta[lane];
      if (grad.dlse.present()) delta -= lane_value(grad.dlse, *unit_, tile.lanes, lane);
      if (grad.delta.present()) lane_value(grad.delta, *unit_, tile.lanes, lane) = delta;
      // The gradient of an infinite lse is often NaN.
      if (tile.softmax.reference[lane] == kInfinity) delta = 0;
    }
  }

  // A worker's tasks are mostly of one unit, and under a window each sees fewer keys than the
  // sample has.
  void find_mean_key() {
    const int64_t owner = int64_t{unit_->batch} * problem_.kv_heads + unit_->kv_head;
    if (std::exchange(mean_key_owner_, owner) == owner) return;
    const KeySample sample(unit_->band, 1);
    const SequenceSpan& span = unit_->sequence.keys;
    const std::span mean(mean_key_.values, problem_.head_dim);
    const float share = 1.0F / static_cast<float>(max_of(sample.count(), 1));
    float* key = keys_.row(0);
    float* squares = centered_keys_.row(0);
    std::ranges::fill(mean, 0.0F);
    std::fill_n(squares, mean.size(), 0.0F);
    for (int32_t number = 0; number < sample.count(); ++number) {
      read_row(kernels_, problem_.k,
               address(problem_.k, span.entry, span.start + sample.key(number), unit_->kv_head),
               problem_.head_dim, key);
      for (size_t column = 0; column < mean.size(); ++column) {
        mean[column] += key[column] * share;
        squares[column] += key[column] * key[column] * share;
      }
    }
    has_mean_key_ = offset_matters(std::inner_product(mean.begin(), mean.end(), mean.begin(), 0.0F),
                                   std::accumulate(squares, squares + mean.size(), 0.0F));
    // With a bfloat16's bits, so that a key less it mostly fits one too.
    for (float& each : mean) {
      each = std::bit_cast<float>((std::bit_cast<uint32_t>(each) + 0x8000U) & 0xFFFF0000U);
    }
  }

  Matrix less_mean_key(const Matrix& keys) const {
    if (!has_mean_key_) return keys;
    const Matrix centered = centered_keys_.slice(0, keys.rows);
    copy(keys, centered);
    for (int32_t row = 0; row < keys.rows; ++row) {
      add_scaled(mean_key_.values, -1, keys.columns, centered.row(row));
    }
    return centered;
  }

  void pack_keys(Range range) {
    const Range seen = unit_->keys_seen();
    kernels_.widen(list_.of_keys(problem_, problem_.k, keys_.columns, *unit_, range, seen), keys_);
    kernels_.widen(list_.of_keys(problem_, problem_.v, values_.columns, *unit_, range, seen),
                   values_);
    const Matrix keys = keys_.slice(0, range.size());
    packed_ = {range, factors_.left(keys, key_buffer_),
               factors_.left_transposed(less_mean_key(keys), transposed_key_buffer_),
               factors_.left(values_.slice(0, range.size()), value_buffer_)};
  }

  void find_probabilities(Tile& tile, const Operand& keys) {
    const Operand& queries = tile.queries.transposed;
    if (options_.is_plain(weights_) &&
        factors_.multiply_and_weigh(keys, queries, problem_.scale, tile.softmax, weights_)) {
      return;
    }
    factors_.multiply(keys, queries, problem_.scale, nullptr, weights_);
    options_.apply(weights_, &derivative_);
    kernels_.probabilities(weights_, tile.softmax.reference);
  }

  // Calls body(tile, keys) for each tile of a key block that is not hidden, with its probabilities
  // in weights_ and their gradient in gradient_.
  template <typename Body>
  void for_each_tile(int32_t block, const Body& body) {
    packed_ = {};
    for (Tile& tile : active_) {
      const Range keys = keys_in_block(block, tile.lanes.seen_by_any);
      if (!options_.select(*unit_, tile.lanes, keys)) continue;
      if (packed_.range.empty()) {
        pack_keys(keys_in_block(block, seen_));
        factors_.look_ahead(problem_, *unit_, keys_in_block(block + 1, seen_));
      }
      const int32_t skipped = keys.begin - packed_.range.begin;
      weights_ = weights_.sized(keys.size(), tile.width);
      gradient_ = gradient_.sized(keys.size(), tile.width);
      find_probabilities(tile, Factors::rows_from(packed_.keys, skipped));
      for (int32_t key = 0; tile.renormalises && key < keys.size(); ++key) {
        for (int32_t lane = 0; lane < tile.width; ++lane) {
          weights_.row(key)[lane] *= tile.factors[lane];
        }
      }
      factors_.multiply(Factors::rows_from(packed_.values, skipped), tile.dout.transposed, 1,
                        nullptr, gradient_);
      if (problem_.dropout.active()) {
        dropout_ = options_.dropout_factors(weights_, problem_.dropout.keep_scale);
        kernels_.scale(gradient_, dropout_);
      }
      body(tile, keys);
    }
  }

  void add_to_delta(Tile& tile, Range /*keys*/) const {
    kernels_.add_lane_products(weights_, gradient_, tile.delta);
  }

  void add_gradients(const Tile& tile, Range keys) {
    const int32_t row = keys.begin % kKeyBlock;
    kernels_.softmax_gradient(gradient_, weights_, tile.delta);
    if (problem_.dropout.active()) kernels_.scale(weights_, dropout_);
    factors_.multiply(factors_.left(weights_, tile_buffer_), tile.dout.plain, 1, kRetainAll.data(),
                      dv_.slice(row, keys.size()));
    if (problem_.grad.dbias.present()) {
      kernels_.transpose(gradient_, by_lane_);
      shared_.dbias.add(*unit_, tile.lanes, overlap(keys, {0, unit_->band.keys}), by_lane_);
    }
    if (score_mods_of(problem_).has_any(kSlopedScoreMods)) kernels_.scale(gradient_, derivative_);
    factors_.multiply(factors_.left(gradient_, tile_buffer_), tile.queries.plain, problem_.scale,
                      kRetainAll.data(), dk_.slice(row, keys.size()));
    factors_.multiply(
        factors_.terms(packed_.transposed_keys, keys.begin - packed_.range.begin, keys.size()),
        factors_.right(gradient_, tile_buffer_), problem_.scale, kRetainAll.data(),
        tile.dq.sized(problem_.head_dim, tile.width));
  }

  // The task before has begun, and waits only for those before it.
  void await_turn(int64_t task, int32_t block) const {
    while (unit_->turns[block].load() != task) std::this_thread::yield();
  }

  // Returns false if the task is the block's first or last.
  bool pass_on_unchanged(int64_t task, int32_t block) const {
    if (!unit_->blocks_of(task - 1).contains(block) ||
        !unit_->blocks_of(task + 1).contains(block)) {
      return false;
    }
    await_turn(task, block);
    unit_->turns[block].store(task + 1);
    return true;
  }

  void hand_on(int64_t task, int32_t block) {
    const bool receives = unit_->blocks_of(task - 1).contains(block);
    const bool passes = unit_->blocks_of(task + 1).contains(block);
    if (receives) await_turn(task, block);
    const Range keys = overlap({block * kKeyBlock, (block + 1) * kKeyBlock}, {0, unit_->band.keys});
    const auto settle = [&](const Matrix& own, const Buffer& sums, const Tensor& result,
                            KeyGradient& scattered) {
      const Matrix mine = own.slice(0, keys.size());
      const Matrix shared =
          receives || passes
              ? Matrix{sums.as<float>(), own.pitch, 0, own.columns}.slice(keys.begin, keys.size())
              : Matrix{};
      if (passes) {
        if (receives) kernels_.add(shared, mine);
        if (!receives) copy(mine, shared);
        return;
      }
      if (receives) kernels_.add(mine, shared);
      if (unit_->list) return scattered.add(*unit_, keys, mine);
      kernels_.narrow(mine, list_.of_keys(problem_, result, own.columns, *unit_, keys, keys));
    };
    settle(dk_, unit_->key_sums, problem_.grad.dk, shared_.dk);
    settle(dv_, unit_->value_sums, problem_.grad.dv, shared_.dv);
    if (passes) unit_->turns[block].store(task + 1);
  }

  struct PackedKeys {
    Range range;
    Operand keys;
    Operand transposed_keys;
    Operand values;
  };

  const Problem& problem_;
  const Kernels& kernels_;
  Factors factors_;
  SharedGradients& shared_;
  Scratch scratch_;
  ScoreOptions options_;
  RowList list_;
  Tile* tiles_;
  Matrix weights_;
  Matrix gradient_;
  Matrix derivative_;
  Matrix tile_buffer_;
  Matrix by_lane_;
  Matrix keys_;
  Matrix key_buffer_;
  Matrix centered_keys_;
  Matrix transposed_key_buffer_;
  Matrix values_;
  Matrix value_buffer_;
  Matrix dk_;
  Matrix dv_;

  BackwardUnit* unit_ = nullptr;
  std::span<Tile> active_;
  Range seen_{};
  FloatRow mean_key_{};
  int64_t mean_key_owner_ = -1;
  bool has_mean_key_ = false;  // that is not zero
  PackedKeys packed_{};
  Matrix dropout_{};
};

// A sink is a key whose value is zero, so the gradient of its score is -probability * delta.
void write_sink_gradient(const Problem& problem, const Kernels& kernels, int32_t head) {
  const float sink = read_sink(kernels, problem, head);
  double sum = 0;
  for (int32_t batch = 0; batch < problem.batch; ++batch) {
    const SequenceSpan span = locate_rows(problem.queries, problem.batch, batch);
    for (int32_t row = span.start; row < span.start + span.length; ++row) {
      const float lse = *problem.lse.at<const float>(span.entry, row, head);
      if (std::isinf(lse)) continue;
      sum -= double{std::exp(sink - lse)} * *problem.grad.delta.at<float>(span.entry, row, head);
    }
  }
  *problem.grad.dsinks.at<float>(0, 0, head) = static_cast<float>(sum);
}

void clear_unused_rows(const Problem& problem, const Kernels& kernels) {
  const Gradients& grad = problem.grad;
  const int32_t batch = problem.batch;
  fill_unused_rows(kernels, batch, problem.queries, grad.dq, problem.heads, problem.head_dim, 0);
  fill_unused_rows(kernels, batch, problem.queries, grad.delta, problem.heads, 1, 0);
  fill_unused_rows(kernels, batch, problem.keys, grad.dk, problem.kv_heads, problem.head_dim, 0);
  fill_unused_rows(kernels, batch, problem.keys, grad.dv, problem.kv_heads, problem.value_dim, 0);
}

void run_backward(const Problem& problem, int32_t most_threads, Interrupt& interrupt) {
  constexpr double kWorkBesideForward = 2.5;
  const Kernels& kernels = choose_kernels();
  int32_t threads = threads_for(estimate_work(problem) * kWorkBesideForward, most_threads);
  SharedGradients shared{{problem, kernels},
                         {problem, problem.grad.dk, problem.head_dim},
                         {problem, problem.grad.dv, problem.value_dim}};
  if (problem.deterministic && (shared.dbias.is_shared() || problem.indices.present())) threads = 1;
  clear_unused_rows(problem, kernels);

  // The block size sets the order of the sums, so when deterministic it must not follow the
  // threads.
  const int32_t floats_a_lane = 3 * problem.head_dim + 2 * problem.value_dim;
  const int32_t block_lanes =
      choose_block_lanes(problem, floats_a_lane, problem.deterministic ? 1 : threads);
  Schedule<BackwardUnit> schedule(problem, block_lanes);
  run_on_threads(threads, [&] {
    BackwardWorker worker(problem, kernels, block_lanes, shared);
    schedule.drain(interrupt, [&](BackwardUnit& unit, int64_t task) { worker.run(unit, task); });
  });

  if (interrupt.happened()) return;
  shared.dbias.finish();
  shared.dk.finish(kernels);
  shared.dv.finish(kernels);
  if (!problem.grad.dsinks.present()) return;
  parallel_for(problem.heads, threads, [&](int64_t head) {
    write_sink_gradient(problem, kernels, static_cast<int32_t>(head));
  });
}

}  // namespace

void backward(const Problem& problem, int32_t most_threads, Interrupt& interrupt) {
  if (problem.grad.dsinks.present() &&
      !problem.grad.delta.present()) {  // dsinks is made from delta
    const int64_t rows = int64_t{problem.queries.entries} * problem.queries.rows;
    const int64_t batch_stride = problem.queries.packed() ? 0 : problem.queries.rows;
    const Buffer deltas(sizeof(float) * rows * problem.heads);
    Problem with_delta = problem;
    with_delta.grad.delta = {deltas.as<float>(), batch_stride, 1, rows, 0, DType::kF32};
    run_backward(with_delta, most_threads, interrupt);
  } else {
    run_backward(problem, most_threads, interrupt);
  }
}

}  // namespace oneflash::cpu
