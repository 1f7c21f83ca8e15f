// The options on a fragment whose keys come from a list; see core/key_list.h. These are the twins
// of the functions on a ScorePlace, whose keys are adjacent.
#pragma once

#include "core/key_list.h"
#include "kernels/attention/gradient.cuh"

namespace oneflash::attention {

// Rows are the heads of one query and columns positions in its list, or with `kRowsAreKeys` the
// other way round.
template <bool kRowsAreKeys>
struct IndexedPlace {
  const Problem& problem;
  const KeyList& list;
  int32_t batch;
  int32_t query;
  int32_t shift;     // see Band
  int32_t head;      // of the lane's first value
  int32_t position;  // likewise
  int32_t last_head;
  bool is_whole;  // the same in the whole warp: every score of the block is visible

  OF_DEVICE static int32_t head_step(int i) {
    return kRowsAreKeys ? tile::column_of(i) : 8 * tile::half_of(i);
  }
  OF_DEVICE int32_t head_at(int i) const { return min_of(head + head_step(i), last_head); }
  OF_DEVICE int32_t key(int i) const {
    return list.key_at(position + (kRowsAreKeys ? 8 * tile::half_of(i) : tile::column_of(i)));
  }
  // Idle rows repeat the last head, since their results are dropped.
  OF_DEVICE bool counts(int i) const {
    return key(i) != KeyList::kSkipped && (!kRowsAreKeys || head + head_step(i) <= last_head);
  }

  // Those of the scores that count for which `test(i)` holds. It is a true loop.
  template <int kSize, typename Test>
  OF_DEVICE FragmentBits<kSize> bits_where(Test test) const {
    static_assert(FragmentBits<kSize>::kWords == 1);
    uint32_t words[2] = {};
    OF_NO_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const uint32_t bit = counts(i) && test(i) ? 1U << FragmentBits<kSize>::bit_of(i) : 0;
      words[0] |= tile::half_of(i) == 0 ? bit : 0;
      words[1] |= tile::half_of(i) == 0 ? 0 : bit;
    }
    return {{{words[0]}, {words[1]}}};
  }
};

template <bool kTileMask, int kSize, bool kRowsAreKeys>
OF_DEVICE void hide_unseen(float (&scores)[kSize], const RowReach& /*reach*/, const TileMask& mask,
                           int32_t /*state*/, const IndexedPlace<kRowsAreKeys>& place) {
  if (kTileMask && (place.problem.mask.present() || mask.tiles.present())) {
    const auto shows = [&](int i) {
      return mask_shows(place.problem, place.batch, place.head_at(i), place.query, place.key(i));
    };
    place.template bits_where<kSize>(shows).fill_others(scores, -kInfinity);
  } else if (!place.is_whole) {
    OF_UNROLL
    for (int i = 0; i < kSize; ++i) scores[i] = place.counts(i) ? scores[i] : -kInfinity;
  }
}

template <int kSize, bool kRowsAreKeys>
OF_DEVICE void add_alibi(float (&scores)[kSize], float scale, const Tensor& slopes,
                         const IndexedPlace<kRowsAreKeys>& place) {
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    const auto distance = static_cast<float>(place.query + place.shift - place.key(i));
    scores[i] =
        ptx::fma(ptx::abs(distance), -*slopes.at<const float>(place.batch, 0, place.head_at(i)),
                 ptx::multiply(scores[i], scale));
  }
}

template <int kSize, bool kRowsAreKeys, typename Visit>
OF_DEVICE void for_each_bias(const Tensor& bias, const IndexedPlace<kRowsAreKeys>& place,
                             Visit visit) {
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    const int32_t key = place.key(i);
    if (key == KeyList::kSkipped) continue;
    const int64_t offset = bias.offset(place.batch, place.query, place.head_at(i), key);
    visit(i, tile::value_of_bits(tile::load_bits(bias, offset), bias.dtype));
  }
}

template <int kSize, bool kRowsAreKeys>
OF_DEVICE FragmentBits<kSize> kept_bits(const Dropout& dropout,
                                        const IndexedPlace<kRowsAreKeys>& place) {
  return place.template bits_where<kSize>([&](int i) {
    return DropoutStream::of(dropout, place.batch, place.head_at(i))
        .keeps(place.query, place.key(i), dropout.threshold);
  });
}

template <int kSize, bool kRowsAreKeys, typename Stats>
OF_DEVICE void renormalise(float (&probs)[kSize], const Problem& problem,
                           const IndexedPlace<kRowsAreKeys>& place, const Stats& stats) {
  const RowLayout& layout = problem.queries;
  const int64_t token = (layout.packed() ? layout.offsets(place.batch) : 0) + place.query;
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    if (!is_huge(stats.lse_log2(i))) continue;
    probs[i] *= *problem.grad.row_factors.at<const float>(place.batch, token, place.head_at(i));
  }
}

}  // namespace oneflash::attention
