// Attention for few queries; see layout.h.
#pragma once

#include "kernels/common/append.cuh"
#include "kernels/decode/fma_products.cuh"
#include "kernels/decode/mma_products.cuh"
#include "kernels/decode/queries.cuh"
#include "kernels/decode/split_kv.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
struct Attend {
  using Layout = decode::Layout<kSpec>;
  using Params = decode::Params;

  OF_DEVICE static void run(const Params& params) {
    with_known_facts<kSpec>(params, [](const Params& known) { run_split(known); });
  }

 private:
  using L = Layout;
  using Stream = KeyStream<kSpec>;
  using Products = std::conditional_t<kSpec.fma, FmaProducts<kSpec>, MmaProducts<kSpec>>;
  using Queries = QueryTile<kSpec, Products>;
  using Scores = typename Products::Scores;

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename L::Shared>(); }

  OF_DEVICE static void run_split(const Params& params) {
    const auto block = static_cast<int32_t>(ptx::block_index());
    const int32_t split = params.split_blocks.quotient(block);
    const int32_t member = params.split_blocks.remainder(block);
    const bool leads = member == 0 && ptx::thread_index() == 0;
    const auto span = SplitKv<kSpec>::find(params, split);
    bool noted = false;
    const auto visit = [&](const Segment& segment) {
      const PackGqaRows rows =
          PackGqaRows::of(params, segment.batch, segment.sequence.queries, segment.row, member);
      if (kSpec.has(Feature::kVarlenQ) && rows.count() == 0) return;
      if (const Range keys = segment.new_keys(params, L::kBlockKeys); !keys.empty()) {
        write_new_keys(params, segment, keys, rows.kv_head);
      }
      Stream stream(params.problem, segment, rows);
      stream.start([&] {
        Queries::start_copy(params, rows);  // first, so as not to queue behind the keys
      });
      if (leads) noted |= segment.note_combine(params, split);
      attend(params, segment, rows, stream);
      epilogue(params, rows,
               segment.is_whole()
                   ? nullptr
                   : params.partials + params.partial_offset(split, segment.slot(), member, 0));
    };
    SplitKv<kSpec>::for_each_segment(params, span, visit);
    if (leads && !noted && params.split_kv && !params.combines_by_sequence) {
      params.combines[split] = {};
    }
  }

  // Each block writes the new keys that it is about to read.
  OF_DEVICE static void write_new_keys(const Params& params, const Segment& segment, Range keys,
                                       int32_t kv_head) {
    const Problem& problem = params.problem;
    const int32_t added = problem.append.layout.rows;
    const int32_t old_keys = segment.sequence.keys.length - added;
    OF_NO_UNROLL
    for (int32_t key = keys.begin + Stream::warp(); key < keys.end; key += kWarps) {
      const common::VectorPlace place{segment.batch, key - old_keys, kv_head};
      if (params.copies_inputs) {
        common::copy_new_key<L::kElementBytes>(problem, place,
                                               locate_key(problem, segment.sequence.keys, key));
      } else {
        common::write_new_key(problem, place, segment.batch, segment.sequence.keys, added,
                              place.row);
      }
    }
    ptx::sync_block();
  }

  // Adds up the slices' parts of the scores, in the same order in every warp.
  OF_DEVICE static void add_slices(Scores& scores, int32_t block) {
    constexpr int kFours = kSpec.columns / 8;
    auto* parts =
        reinterpret_cast<tile::Floats4*>(shared().exchange) + block % 2 * kFours * L::kThreads;
    OF_UNROLL
    for (int n = 0; n < kFours; ++n) {
      parts[n * L::kThreads + ptx::thread_index()] = {
          {scores[4 * n], scores[4 * n + 1], scores[4 * n + 2], scores[4 * n + 3]}};
    }
    ptx::sync_block();
    const int first = ptx::thread_index() - 32 * Stream::slice();
    OF_UNROLL
    for (int n = 0; n < kFours * L::kSlices; ++n) {
      const tile::Floats4 part = parts[n % kFours * L::kThreads + first + 32 * (n / kFours)];
      OF_UNROLL
      for (int i = 0; i < 4; ++i) {
        scores[n % kFours * 4 + i] =
            part.value[i] + (n < kFours ? 0.0F : scores[n % kFours * 4 + i]);
      }
    }
  }

  // A lane's two rows, which may be different heads of one token.
  struct LaneRows {
    attention::ScorePlace<false> place;
    attention::RowReach reach;
    float scale;
    float query_scales[2];  // with an FP8 cache

    OF_DEVICE static LaneRows of(const Problem& problem, const Segment& segment,
                                 const PackGqaRows& rows) {
      const Band band{problem.window, rows.queries.length,
                      segment.sequence.valid() ? segment.sequence.keys.length : 0};
      const int first = min_of(tile::lane_row(), rows.count() - 1);
      const int second = min_of(tile::lane_row() + 8, rows.count() - 1);
      LaneRows lane{{rows.batch, rows.head(first), rows.token(first), 0, band,
                     rows.token(second) - rows.token(first), rows.head(second) - rows.head(first)},
                    {{band.keys_of(rows.token(first)), band.keys_of(rows.token(second))}},
                    problem.scale * tile::descale_of(problem.q_descale, rows.batch, rows.kv_head) *
                        tile::descale_of(problem.k_descale, rows.batch, rows.kv_head)};
      if constexpr (L::kScalesQueries) {
        lane.query_scales[0] = shared().query_scales[first];
        lane.query_scales[1] = shared().query_scales[second];
      }
      return lane;
    }

    // Applies the score mods and masks to the keys from place.column, and returns the scale due.
    OF_DEVICE float adjust(Scores& scores, const Problem& problem) const {
      if constexpr (L::kScalesQueries) tile::scale_rows(scores, query_scales);
      const float due = attention::apply_score_mods<kSpec.features>(scores, problem, scale, place);
      if (reach.cuts(place.column, kSpec.columns)) {
        reach.bits<kSpec.columns / 2>(place.column).fill_others(scores, -kInfinity);
      }
      if (kSpec.has(Feature::kMask) && problem.mask.present()) {
        attention::for_each_element<const uint8_t, kSpec.columns / 2>(
            problem.mask, place,
            [&](int i, const uint8_t* shown) { scores[i] = *shown != 0 ? scores[i] : -kInfinity; });
      }
      return due;
    }
  };

  // Leaves each stream's result in shared memory.
  OF_DEVICE static void attend(const Params& params, const Segment& segment,
                               const PackGqaRows& rows, Stream& stream) {
    const Problem& problem = params.problem;
    if (!Queries::copies(params)) Queries::convert(params, segment, rows);
    if constexpr (L::kScalesQueries) ptx::sync_block();
    LaneRows lane = LaneRows::of(problem, segment, rows);
    ptx::copy_wait<kSpec.stages>();
    ptx::sync_block();

    Products products(rows.count());
    attention::Softmax<L::kProductType, kSpec.features> softmax{};
    softmax.reset();
    int stage = 0;
    for (int32_t block = segment.blocks.begin; block < segment.blocks.end; ++block) {
      ptx::copy_wait<kSpec.stages - 1>();
      ptx::sync_warp();
      Scores scores;
      products.gemm_qk(scores, stage);
      if constexpr (L::kSlices > 1) add_slices(scores, block);
      lane.place.column = Stream::first_key(block);
      const float scale = lane.adjust(scores, problem);
      typename Products::Probs probs;
      softmax.step(
          scores, scale, [&](const float(&factor)[2]) { products.scale_rows(factor); },
          [&](int i, float first, float second) { Products::set_pair(probs, i, first, second); });
      products.gemm_pv(probs, stage);
      ptx::sync_warp();
      stream.fetch(block + kSpec.stages, stage);
      stage = stage + 1 == kSpec.stages ? 0 : stage + 1;
    }
    if (stream.is_spoiled() || !segment.sequence.valid()) softmax.spoil();

    ptx::sync_block();  // the results take the rings' place
    auto& result = shared().results[Stream::warp() / L::kSlices];
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = tile::lane_row() + 8 * half;
      const float row_sum = softmax.row_sum(half);
      if (Products::first_row_held(half) >= rows.count()) continue;
      if (tile::lane_column() == 0 && Stream::slice() == 0) {
        result.running_maxes[row] = softmax.running_max(half);
        result.row_sums[row] = row_sum;
      }
      products.store_sums(result, half);
    }
    ptx::sync_block();
  }

  // Adds up the streams, into `partials` if there are any and otherwise into the output.
  OF_DEVICE static void epilogue(const Params& params, const PackGqaRows& rows, float* partials) {
    constexpr int kFours = kSpec.value_dim / 4;
    const int32_t columns = params.problem.value_dim;
    for (int index = ptx::thread_index(); index < rows.count() * kFours; index += L::kThreads) {
      const int row = index / kFours;
      const int column = index % kFours * 4;
      if (column >= columns) continue;
      PartialRow parts[L::kStreams];
      OF_UNROLL
      for (int stream = 0; stream < L::kStreams; ++stream) {
        const auto& result = shared().results[stream];
        parts[stream] = {{*reinterpret_cast<const tile::Floats4*>(&result.sums[row][column])},
                         result.running_maxes[row],
                         result.row_sums[row]};
      }
      const PartialRow whole = PartialRow::sum(parts);
      if (partials == nullptr) {
        rows.finish(row, column, whole);
        continue;
      }
      auto* fours = reinterpret_cast<tile::Floats4*>(partials + row * params.partial_floats());
      fours[column / 4] = whole.sums[0];
      if (column == 0) fours[columns / 4] = {{whole.running_max, whole.row_sum}};
    }
    ptx::sync_block();  // the next segment overwrites the results
  }
};

}  // namespace oneflash::decode
