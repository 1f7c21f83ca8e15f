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

// The blocks of keys in which a listed mask may show something to a task.
Range blocks_shown(const Problem& problem, const Unit& unit, const LaneBlock& block);

// The weight of a score beside the top one, which may be minus infinity.
inline float weight_of(float score, float top) {
  return score == top ? 1.0F : std::exp(score - top);
}

// How a lane's softmax ends.
struct LaneResult {
  float normaliser;  // of its weights; 0 if it saw nothing
  float lse;
};
LaneResult finish_lane(const Problem& problem, const Kernels& kernels, const Lanes& lanes,
                       const Softmax& softmax, int32_t lane);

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

  // Adds a tensor that is laid out like the bias.
  void add_term(const Matrix& scores, const Tensor& term);

  // For each score 0 if it is dropped, or else `kept`. Valid until the next `apply`.
  Matrix dropout_factors(const Matrix& scores, float kept);

 private:
  bool select_mask_tiles();
  bool select_listed_keys();
  void apply_to_listed_keys(const Matrix& scores) const;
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
  Range keys_{};                                // the tile's, less those past the last
  Rows mask_{};                                 // none if the whole tile shows
  std::array<int32_t, kKeyBlock> listed_keys_;  // with indices
};

}  // namespace oneflash::cpu
