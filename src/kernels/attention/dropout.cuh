// Dropout's mask for a fragment of scores.
#pragma once

#include "core/dropout.h"
#include "kernels/attention/mask.cuh"

namespace oneflash::attention {

// Calls `visit(i, kept)` for each value of the fragment.
template <int kSize, bool kRowsAreKeys, typename Visit>
OF_DEVICE void for_each_dropout(const DropoutStream& stream, uint32_t threshold,
                                const ScorePlace<kRowsAreKeys>& place, Visit visit) {
  OF_UNROLL
  for (int pair = 0; pair < kSize / 4; ++pair) {
    const int first = pair / 2 * 8 + pair % 2;
    const DropoutBlock block =
        kRowsAreKeys ? stream.block(place.query(first), place.key(0))
                     : stream.block(place.query(0), place.key(0), tile::column_of(first));
    OF_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
      const int row_half = corner % 2;
      const int column_half = corner / 2;
      visit(first + 2 * row_half + 4 * column_half,
            kRowsAreKeys ? block.keeps(column_half, row_half, threshold)
                         : block.keeps(row_half, column_half, threshold));
    }
  }
}

// The same as bits, which can be worked out before the scores are ready. It is a true loop, which
// needs few registers.
template <int kSize, bool kRowsAreKeys>
OF_DEVICE FragmentBits<kSize> kept_bits(const DropoutStream& stream, uint32_t threshold,
                                        ScorePlace<kRowsAreKeys> place) {
  constexpr int kPart = 16;
  static_assert(kSize % kPart == 0 && FragmentBits<kSize>::kWords == 1);
  FragmentBits<kSize> kept{};
  OF_NO_UNROLL
  for (int bit = 0; bit < kSize / 2; bit += kPart / 2, place.column += 2 * kPart) {
    FragmentBits<kPart> part{};
    for_each_dropout<kPart>(stream, threshold, place,
                            [&](int i, bool keep) { part.set_if(i, keep); });
    kept.word[0][0] |= part.word[0][0] << bit;
    kept.word[1][0] |= part.word[1][0] << bit;
  }
  return kept;
}

template <int kSize, bool kRowsAreKeys>
OF_DEVICE FragmentBits<kSize> kept_bits(const Dropout& dropout,
                                        const ScorePlace<kRowsAreKeys>& place) {
  return kept_bits<kSize>(DropoutStream::of(dropout, place.batch, place.head), dropout.threshold,
                          place);
}

// The same as masks for a packed operand: more registers than bits, but half the instructions.
template <int kSteps>
struct KeptMasks {
  uint32_t word[kSteps][4];

  OF_DEVICE void draw(int step, const DropoutStream::Row& row, uint32_t threshold) {
    const DropoutBlock even = row.block(16 * step);
    const DropoutBlock odd = row.block(16 * step + 1);
    OF_UNROLL
    for (int n = 0; n < 4; ++n) {
      word[step][n] = ptx::spread_signs(even.kept_signs(n % 2, threshold),
                                        odd.kept_signs(n % 2, threshold), n / 2);
    }
  }

  OF_DEVICE void apply(uint32_t (&probs)[kSteps][4]) const {
    OF_UNROLL
    for (int n = 0; n < 4 * kSteps; ++n) probs[n / 4][n % 4] &= word[n / 4][n % 4];
  }
};

// Zeroes the dropped values of P in a packed operand.
template <int kSteps>
OF_DEVICE void drop_probs(uint32_t (&probs)[kSteps][4], const FragmentBits<8 * kSteps>& kept) {
  OF_UNROLL
  for (int i = 0; i < 8 * kSteps; ++i) {
    if (!kept.test(i)) tile::zero_in_operand(probs, i);
  }
}

}  // namespace oneflash::attention
