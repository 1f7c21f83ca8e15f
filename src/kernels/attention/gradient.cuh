// The softmax's backward, between the GEMMs: P = exp(S - lse) and dS = P * (dP - delta), where
// delta = sum(dO * O) for each query.
#pragma once

#include "kernels/attention/softmax.cuh"
#include "kernels/ptx/copy.cuh"

namespace oneflash::attention {

// A query's lse in units of log 2. For an empty row it is +inf, which makes P 0.
OF_DEVICE float lse_log2_of(float lse) {
  return lse == -kInfinity ? kInfinity : to_log2_units(lse);
}

OF_DEVICE bool is_huge(float lse_log2) {
  return (ptx::abs(lse_log2) > kHugeScore) & (lse_log2 != kInfinity);
}

// More than the error that rounding has left in a huge lse.
OF_DEVICE float rounding_of(float lse_log2) { return ptx::abs(lse_log2) * 0x1p-21F; }

// The lses and deltas of a fragment whose rows are queries.
struct RowStats {
  float lses[2];
  float deltas[2];

  OF_DEVICE float lse_log2(int i) const { return lses[tile::half_of(i)]; }
  OF_DEVICE float delta(int i) const { return deltas[tile::half_of(i)]; }
};

// The same where columns are queries, in shared memory.
struct ColumnStats {
  const float* lses;
  const float* deltas;

  // Where a column's term is kept: a lane's four of each 16 columns lie together.
  OF_PORTABLE static constexpr int slot(int column) {
    return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
  }

  OF_DEVICE float lse_log2(int i) const { return read(lses, i); }
  OF_DEVICE float delta(int i) const { return read(deltas, i); }

  OF_DEVICE static float read(const float* stats, int i) {
    const tile::Floats4 four =
        reinterpret_cast<const tile::Floats4*>(stats)[i / 8 * 4 + ptx::thread_index() % 4];
    return four.value[i / 4 % 2 * 2 + i % 2];
  }
};

// Column stats of which the first `kCount` can be read ahead, to hide shared memory's latency.
template <int kCount>
struct PrefetchedStats {
  static_assert(kCount % 2 == 0);

  ColumnStats stored;
  float lses[kCount];
  float deltas[kCount];

  OF_DEVICE void prefetch_lses() {
    OF_UNROLL
    for (int n = 0; n < kCount; ++n) lses[n] = stored.lse_log2(n / 2 * 4 + n % 2);
  }
  OF_DEVICE void prefetch_deltas() {
    OF_UNROLL
    for (int n = 0; n < kCount; ++n) deltas[n] = stored.delta(n / 2 * 4 + n % 2);
  }
  OF_DEVICE float lse_log2(int i) const {
    return i < 2 * kCount ? lses[i / 4 * 2 + i % 2] : stored.lse_log2(i);
  }
  OF_DEVICE float delta(int i) const {
    return i < 2 * kCount ? deltas[i / 4 * 2 + i % 2] : stored.delta(i);
  }
};

// With a huge lse, its own rounding outweighs what tells the scores apart. A score within that
// rounding of it is taken to be the top one, which keeps P finite.
template <int kSize, typename Stats>
OF_DEVICE void settle_huge_scores(float (&scores)[kSize], const Stats& stats) {
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    const float lse_log2 = stats.lse_log2(i);
    const float margin = is_huge(lse_log2) ? rounding_of(lse_log2) : -kInfinity;
    scores[i] = scores[i] > lse_log2 - margin ? lse_log2 : scores[i];
  }
}

// Multiplies the P of huge rows by their factors; see simt/renormalise.cuh.
template <int kSize, bool kRowsAreKeys, typename Stats>
OF_DEVICE void renormalise(float (&probs)[kSize], const Problem& problem,
                           const ScorePlace<kRowsAreKeys>& place, const Stats& stats) {
  const RowLayout& layout = problem.queries;
  const int64_t start = layout.packed() ? layout.offsets(place.batch) : 0;  // it is valid
  const float* factors = problem.grad.row_factors.at<const float>(place.batch, start, place.head);
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    const int32_t query = min_of(place.query(i), place.band.queries - 1);
    if (is_huge(stats.lse_log2(i))) probs[i] *= factors[query];
  }
}

// A huge row's factor, from the sum of its P.
OF_DEVICE float row_factor(const Problem& problem, int32_t head, float lse_log2, float sum) {
  sum += ptx::exp2(ptx::min(sink_of(problem, head) - lse_log2, 0.0F));
  // A sum that is further below 1 than rounding explains has keys in another call.
  return sum > ptx::max(ptx::exp2(-rounding_of(lse_log2)), 0.25F) ? ptx::reciprocal(sum) : 1.0F;
}

// What a block's work needs besides its fragments.
template <bool kRowsAreKeys, typename Place = ScorePlace<kRowsAreKeys>>
struct GradientBlock {
  Place place;
  RowReach reach;
  int32_t mask_state;
  bool huge;              // some lse is; the same in the whole warp
  bool plain_slopes;      // leave the score mods' slopes out of dS
  bool ordinary = false;  // known to need no mask, option or care for huge scores
};

// One that is added to every block, so that it makes none of them unusual.
template <typename Bias>
concept OrdinaryBias = Bias::kIsOrdinary;

// Dropout's scale and a score mod's slope make a kernel take delta off dP before it has P.
OF_PORTABLE constexpr bool subtracts_delta_first(Features features) {
  return features.has(Feature::kDropout) || features.has_any(kSlopedScoreMods);
}

// The first half of `softmax_backward`. It touches `dp` only if `subtracts_delta_first`.
template <Features kFeatures, bool kWantsDs, int kSize, typename Block, typename Stats,
          typename Bias>
OF_DEVICE void recompute_probs(float (&scores)[kSize], float (&dp)[kSize], const Problem& problem,
                               const Block& block, const Stats& stats,
                               const FragmentBits<kSize>& kept, const Bias& bias) {
  const auto& place = block.place;
  if constexpr (subtracts_delta_first(kFeatures) && kWantsDs) {
    if (problem.dropout.active()) kept.fill_others(dp, 0.0F);
    OF_UNROLL
    for (int i = 0; i < kSize; ++i) {
      dp[i] = ptx::fma(dp[i], problem.dropout.keep_scale, -stats.delta(i));
    }
  }

  float scale = problem.scale * kLog2E;
  if (OF_RARELY(!block.ordinary)) {
    scale = apply_score_mods<kFeatures>(scores, problem, problem.scale, place, bias,
                                        [&](int i, float slope) {
                                          if (kWantsDs && !block.plain_slopes) dp[i] *= slope;
                                        });
    if (OF_RARELY(block.huge || scale <= 0.0F)) {
      to_log2_units<kFeatures.has(Feature::kBias)>(scores, scale);
      scale = 1.0F;
      if (block.huge) settle_huge_scores(scores, stats);
    }
    hide_unseen<kFeatures.has(Feature::kBlockMask)>(scores, block.reach, problem.tile_mask,
                                                    block.mask_state, place);
  } else if constexpr (OrdinaryBias<Bias>) {
    return bias.template for_each<kSize>(problem, place, [&](int i, float term) {
      scores[i] =
          ptx::exp2(ptx::fma(ptx::fma(scores[i], problem.scale, term), kLog2E, -stats.lse_log2(i)));
    });
  }

  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    scores[i] = ptx::exp2(ptx::fma(scores[i], scale, -stats.lse_log2(i)));
  }
  if (kFeatures.has(Feature::kBias) &&
      OF_RARELY(block.huge && problem.grad.row_factors.present())) {
    renormalise(scores, problem, place, stats);
  }
}

// The second half.
template <Features kFeatures, bool kWantsDs, int kSize, typename Stats, typename Done>
OF_DEVICE void compute_ds(const float (&p)[kSize], float (&dp)[kSize], const Stats& stats,
                          Done done) {
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    if constexpr (kWantsDs) {
      dp[i] = p[i] * (subtracts_delta_first(kFeatures) ? dp[i] : dp[i] - stats.delta(i));
    }
    if (i % 2 == 1) done(i - 1);
  }
}

// Turns `scores` into P and, with `kWantsDs`, `dp` into the gradient of the scaled scores. Calls
// `done(i)` as soon as values i and i + 1 are ready, so that rounding them frees their registers.
// Returns the scores that dropout keeps, if it is active: P has neither its zeros nor its scale.
template <Features kFeatures, bool kWantsDs, int kSize, typename Block, typename Stats,
          typename Done>
OF_DEVICE FragmentBits<kSize> softmax_backward(float (&scores)[kSize], float (&dp)[kSize],
                                               const Problem& problem, const Block& block,
                                               const Stats& stats, Done done) {
  FragmentBits<kSize> kept{};
  if constexpr (kFeatures.has(Feature::kDropout)) {
    if (problem.dropout.active()) kept = kept_bits<kSize>(problem.dropout, block.place);
  }
  recompute_probs<kFeatures, kWantsDs>(scores, dp, problem, block, stats, kept, BiasInPlace{});
  compute_ds<kFeatures, kWantsDs>(scores, dp, stats, done);
  return kept;
}

template <int kSize>
OF_DEVICE void add_to_row_sums(float (&sums)[2], const float (&fragment)[kSize]) {
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) sums[tile::half_of(i)] += fragment[i];
}

// Adds the sums of the warp's diagonals of dS to a dbias with an element for each. Value m of a
// lane stands for the diagonal 8 (m - 1) + lane_column - lane_row, counted from that of the warp's
// corner.
template <int kSize>
OF_DEVICE void add_diagonals(const float (&ds)[kSize], const Tensor& dbias,
                             const ScorePlace<false>& place) {
  constexpr int kGroups = kSize / 4;
  const int lane = ptx::fresh_lane();
  float sums[2][kGroups + 2] = {};  // of the even columns, and of the odd
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) sums[i % 2][i / 4 + 1 - tile::half_of(i)] += ds[i];
  // A diagonal goes on as many rows down as columns to the right, where it may be in the next
  // value.
  OF_UNROLL
  for (int columns = 1; columns < 8; columns *= 2) {
    const auto& further = sums[columns == 1 ? 1 : 0];
    OF_UNROLL
    for (int m = kGroups + 1; m >= 0; --m) {
      const float sent = lane / 4 >= columns ? further[m] : m > 0 ? further[m - 1] : 0.0F;
      sums[0][m] += ptx::shuffle(sent, (lane + 4 * columns + columns / 2) % 32);
    }
  }
  float* table = dbias.at<float>(place.batch, 0, place.head);
  const Range distances{1 - place.band.queries, lane % 4 == 0 ? place.band.keys : INT32_MIN};
  OF_UNROLL
  for (int m = 0; m < kGroups + 2; ++m) {
    const int32_t distance = place.column - place.row + 8 * (m - 1);
    if (distance >= distances.begin && distance < distances.end) {
      ptx::add_to_global(table + distance, sums[0][m]);
    }
  }
}

// Adds a block's dS to a float32 dbias that other blocks share, or stores it in one of its own.
template <int kSize>
OF_DEVICE void write_bias_gradient(const float (&ds)[kSize], const Tensor& dbias, bool shared,
                                   const ScorePlace<false>& place) {
  if (shared) {
    const auto add_pair = [&](int i, float* at) { ptx::add_pair_to_global(at, ds[i], ds[i + 1]); };
    if (ptx::kArchitecture >= 90 && for_each_pair<float, kSize>(dbias, place, add_pair)) return;
    for_each_element<float, kSize>(dbias, place,
                                   [&](int i, float* at) { ptx::add_to_global(at, ds[i]); });
  } else if (dbias.dtype == DType::kF32) {
    for_each_element<float, kSize>(dbias, place, [&](int i, float* at) { *at = ds[i]; });
  } else {
    const auto pack = [&](float first, float second) {
      return dbias.dtype == DType::kF16 ? ptx::pack_f16(first, second)
                                        : ptx::pack_bf16(first, second);
    };
    const auto store_pair = [&](int i, uint16_t* at) {
      *reinterpret_cast<uint32_t*>(at) = pack(ds[i], ds[i + 1]);
    };
    if (ptx::kArchitecture >= 90 && for_each_pair<uint16_t, kSize>(dbias, place, store_pair)) {
      return;
    }
    for_each_element<uint16_t, kSize>(
        dbias, place, [&](int i, uint16_t* at) { *at = static_cast<uint16_t>(pack(ds[i], 0.0F)); });
  }
}

}  // namespace oneflash::attention
