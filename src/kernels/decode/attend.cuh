// Attention for few queries; see layout.h.
#pragma once

#include "kernels/common/append.cuh"
#include "kernels/decode/guess.cuh"
#include "kernels/decode/queries.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec>
struct Attend {
  using Layout = decode::Layout<kSpec>;
  using Params = decode::Params;

  OF_DEVICE static void run(const Params& params) {
    with_known_facts<kSpec>(params, [](const Params& known) { work_through_share(known); });
  }

 private:
  using L = Layout;
  using Stream = KeyStream<kSpec>;
  using Scores = typename Stream::Scores;

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename L::Shared>(); }

  OF_DEVICE static void work_through_share(const Params& params) {
    bool guesses = is_plain(kSpec) && params.guesses;
    if (guesses) ptx::begin_guessing();
    for (; !try_share(params, guesses) && guesses; guesses = false) {
      ptx::copy_wait<0>();
      ptx::sync_block();
    }
  }

  // Returns false if it guessed wrong.
  OF_DEVICE static bool try_share(const Params& params, bool guesses) {
    const auto block = static_cast<int32_t>(ptx::block_index());
    const int32_t team = params.team_size.quotient(block);
    const int32_t member = params.team_size.remainder(block);
    const bool leads = member == 0 && ptx::thread_index() == 0;
    const auto span = Share<kSpec>::find(params, team, guesses);
    Guess<kSpec> guess(params.problem, guesses, span.measured);
    bool noted = false;
    const auto visit = [&](const Piece& piece) {
      const PackedRows rows =
          PackedRows::of(params, piece.batch, piece.sequence.queries, piece.row, member);
      if (!is_plain(kSpec) && rows.count() == 0) return true;
      guess.prefetch(piece, rows.kv_head);
      if (const Range keys = piece.new_keys(params, L::kBlockKeys); !keys.empty()) {
        guess.await();
        if (!guess.was_right()) return false;
        write_new_keys(params, piece, keys, rows.kv_head);
      }
      Stream stream(params.problem, piece, rows.kv_head);
      stream.start([&] {
        guess.await();
        QueryTile<kSpec>::start_copy(params, rows);  // first, so as not to queue behind the keys
      });
      if (!guess.was_right()) return false;
      if (leads) noted |= piece.note_join(params, team);
      attend(params, piece, rows, stream);
      write_rows(params, rows,
                 piece.is_whole()
                     ? nullptr
                     : params.partials + params.partial_offset(team, piece.slot(), member, 0));
      return true;
    };
    if (!Share<kSpec>::for_each_piece(params, span, visit)) return false;
    guess.await();  // where there was no piece
    if (!guess.was_right()) return false;
    if (leads && !noted && params.splits && !params.joins_by_sequence) params.joins[team] = {};
    return true;
  }

  // Each block writes the new keys that it is about to read.
  OF_DEVICE static void write_new_keys(const Params& params, const Piece& piece, Range keys,
                                       int32_t kv_head) {
    const Problem& problem = params.problem;
    const int32_t added = problem.append.layout.rows;
    const int32_t old_keys = piece.sequence.keys.length - added;
    OF_NO_UNROLL
    for (int32_t key = keys.begin + Stream::warp(); key < keys.end; key += kWarps) {
      const common::VectorPlace place{piece.batch, key - old_keys, kv_head};
      if (params.copies_inputs) {
        common::copy_new_key<L::kElementBytes>(problem, place,
                                               locate_key(problem, piece.sequence.keys, key));
      } else {
        common::write_new_key(problem, place, piece.batch, piece.sequence.keys, added, place.row);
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

  // What a lane knows of its two rows. Unlike elsewhere they may be different heads of one token.
  struct LaneRows {
    attention::RowReach reach;
    float scales[2];
    float slopes[2];  // of ALiBi, in units of log 2
    int32_t positions[2];

    OF_DEVICE static LaneRows of(const Problem& problem, const Piece& piece,
                                 const PackedRows& rows) {
      const Band band{problem.window, rows.queries.length,
                      piece.sequence.valid() ? piece.sequence.keys.length : 0};
      const float scale = problem.scale *
                          tile::descale_of(problem.q_descale, rows.batch, rows.kv_head) *
                          tile::descale_of(problem.k_descale, rows.batch, rows.kv_head);
      LaneRows lane{};
      OF_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = min_of(tile::lane_row() + 8 * half, rows.count() - 1);
        lane.reach.columns[half] = band.keys_of(rows.token(row));
        lane.scales[half] = scale * (Stream::kNarrow ? shared().query_scales[row] : 1.0F) *
                            (problem.softcap != 0.0F ? 1.0F : kLog2E);
        lane.positions[half] = rows.token(row) + band.shift();
        if (problem.alibi_slopes.present()) {
          lane.slopes[half] =
              -kLog2E * *problem.alibi_slopes.at<const float>(rows.batch, 0, rows.head(row));
        }
      }
      return lane;
    }

    // Leaves the scores in units of log 2. There is time to spare, so the scale is not fused.
    OF_DEVICE void adjust(Scores& scores, const Problem& problem, int32_t first_key) const {
      constexpr int kSize = kSpec.columns / 2;
      OF_UNROLL
      for (int i = 0; i < kSize; ++i) {
        scores[i] = ptx::multiply(scores[i], scales[tile::half_of(i)]);
      }
      if (problem.softcap != 0.0F) {
        const attention::Softcap softcap(1.0F, problem.softcap);
        OF_UNROLL
        for (int i = 0; i < kSize; ++i) softcap.apply(scores[i]);
      }
      if (problem.alibi_slopes.present()) {
        OF_UNROLL
        for (int i = 0; i < kSize; ++i) {
          const int32_t distance =
              positions[tile::half_of(i)] - (first_key + tile::lane_column() + tile::column_of(i));
          scores[i] =
              ptx::fma(ptx::abs(static_cast<float>(distance)), slopes[tile::half_of(i)], scores[i]);
        }
      }
      if (reach.cuts(first_key, kSpec.columns)) {
        reach.bits<kSize>(first_key).fill_others(scores, -kInfinity);
      }
    }
  };

  // Leaves each stream's result in shared memory.
  OF_DEVICE static void attend(const Params& params, const Piece& piece, const PackedRows& rows,
                               Stream& stream) {
    const Problem& problem = params.problem;
    if (Stream::kNarrow || !params.copies_inputs) QueryTile<kSpec>::convert(params, piece, rows);
    if constexpr (Stream::kNarrow) ptx::sync_block();  // for the queries' scales
    const LaneRows lane = LaneRows::of(problem, piece, rows);
    ptx::copy_wait<kSpec.stages>();
    ptx::sync_block();
    typename Stream::Queries queries;
    QueryTile<kSpec>::load(queries, rows.count());

    typename Stream::Sums sums = {};
    attention::Softmax softmax{};
    softmax.reset();
    int stage = 0;
    for (int32_t block = piece.blocks.begin; block < piece.blocks.end; ++block) {
      ptx::copy_wait<kSpec.stages - 1>();
      ptx::sync_warp();
      Scores scores;
      Stream::multiply_keys(scores, queries, stage);
      if constexpr (L::kSlices > 1) add_slices(scores, block);
      lane.adjust(scores, problem, Stream::first_key(block));
      typename Stream::Weights weights;
      softmax.step(
          scores, 1.0F, [&](const float(&factor)[2]) { tile::scale_rows(sums, factor); },
          [&](int i, float first, float second) {
            tile::pack_into_operand<Stream::kProductType>(weights, i, first, second);
          });
      Stream::add_values(sums, weights, stage);
      ptx::sync_warp();
      stream.fetch(block + kSpec.stages, stage);
      stage = stage + 1 == kSpec.stages ? 0 : stage + 1;
    }
    if (stream.is_spoiled() || !piece.sequence.valid()) softmax.spoil();

    ptx::sync_block();  // the results take the rings' place
    auto& result = shared().results[Stream::warp() / L::kSlices];
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = tile::lane_row() + 8 * half;
      const float weight = softmax.row_sum(half);
      if (row >= rows.count()) continue;
      if (tile::lane_column() == 0 && Stream::slice() == 0) {
        result.references[row] = softmax.reference(half);
        result.weights[row] = weight;
      }
      OF_UNROLL
      for (int n = 0; n < L::kValueColumns / 4; ++n) {
        const int i = n / 2 * 4 + 2 * half + n % 2;
        result.sums[row][Stream::slice() * L::kValueColumns + Stream::sum_column(i)] = sums[i];
      }
    }
    ptx::sync_block();
  }

  // Adds up the streams, into `partials` if there are any and otherwise into the output.
  OF_DEVICE static void write_rows(const Params& params, const PackedRows& rows, float* partials) {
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
        parts[stream] = {*reinterpret_cast<const tile::Floats4*>(&result.sums[row][column]),
                         result.references[row], result.weights[row]};
      }
      const PartialRow whole = PartialRow::sum(parts);
      if (partials == nullptr) {
        rows.finish(row, column, whole);
        continue;
      }
      auto* fours = reinterpret_cast<tile::Floats4*>(partials + row * params.partial_floats());
      fours[column / 4] = whole.sums;
      if (column == 0) fours[columns / 4] = {{whole.reference, whole.weight}};
    }
    ptx::sync_block();  // the next piece overwrites the results
  }
};

}  // namespace oneflash::decode
