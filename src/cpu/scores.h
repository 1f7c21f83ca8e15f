// A tile of scores, as both passes see it: its lanes, its keys, and the options that act on it.
#pragma once

#include <array>

#include "core/features.h"
#include "cpu/rows.h"
#include "cpu/scratch.h"

namespace oneflash::cpu {

// `count` lanes of a unit, from its lane `first`.
void describe_lanes(const Problem& problem, const Unit& unit, int64_t first, int32_t count,
                    Lanes& lanes);

// The part of a key block that a tile covers so as to take in `wanted`. It may pass the last key.
constexpr Range keys_in_block(int32_t block, Range wanted) {
  const Range keys = overlap(wanted, {block * kKeyBlock, (block + 1) * kKeyBlock});
  if (keys.empty()) return {0, 0};
  return {keys.begin / kGranule * kGranule, round_up(keys.end, kGranule)};
}

class ScoreOptions {
 public:
  ScoreOptions(const Problem& problem, const Kernels& kernels, Scratch& scratch);

  // Moves to a tile. Returns false if it is empty or the mask hides all of it.
  bool select(const Unit& unit, const Lanes& lanes, Range keys);

  // Whether `apply` has nothing to do.
  bool is_plain(const Matrix& scores) const;

  // Takes the tile's scaled products to its scores. `derivative`, if any, gets the score mods'
  // slope.
  void apply(const Matrix& scores, const Matrix* derivative = nullptr);

  // For each score 0 if it is dropped, or else `kept`. Valid until the next `apply`.
  Matrix dropout_factors(const Matrix& scores, float kept);

 private:
  bool select_mask_tiles();
  Matrix gather(const Rows& rows);

  const Problem& problem_;
  const Kernels& kernels_;
  Matrix by_lane_;
  Matrix by_key_;
  RowList mask_list_;
  RowList bias_list_;
  std::array<uint8_t, kKeyBlock>* unpacked_bits_;  // for each lane
  std::array<const void*, kLanes> unpacked_starts_;

  const Unit* unit_ = nullptr;
  const Lanes* lanes_ = nullptr;
  Range keys_{};  // the tile's, less those past the last
  Rows mask_{};   // none if the whole tile shows
};

}  // namespace oneflash::cpu
