#include "cpu/scores.h"

#include <algorithm>
#include <cstring>

#include "core/features.h"

namespace oneflash::cpu {
namespace {

static_assert(kMaskTile == kKeyBlock, "a key block is a column of mask tiles");

// How many entries of a boolean mask are true.
int32_t count_shown(const Rows& mask) {
  int32_t shown = 0;
  for (int32_t row = 0; row < mask.count; ++row) {
    const auto* bytes = static_cast<const uint8_t*>(mask.starts[row]);
    uint8_t in_row = 0;  // narrow, so that the contiguous loop vectorises well
    if (mask.column_stride == 1) {
      for (int32_t key = 0; key < mask.columns; ++key) in_row += bytes[key] != 0 ? 1 : 0;
    } else {
      for (int32_t key = 0; key < mask.columns; ++key) {
        in_row += bytes[key * mask.column_stride] != 0 ? 1 : 0;
      }
    }
    shown += in_row;
  }
  return shown;
}

}  // namespace

void describe_lanes(const Problem& problem, const Unit& unit, int64_t first, int32_t count,
                    Lanes& lanes) {
  auto query = static_cast<int32_t>(first / unit.group);
  auto member = static_cast<int32_t>(first % unit.group);
  lanes.count = count;
  lanes.seen_by_any = unit.keys_seen(first, count);
  for (int32_t lane = 0; lane < round_up(count, kGranule); ++lane) {
    const int32_t head = unit.kv_head * unit.group + member;
    const Range keys = unit.band.keys_of(query);
    lanes.query[lane] = query;
    lanes.head[lane] = head;
    lanes.first_key[lane] = keys.begin;
    lanes.end_key[lane] = keys.end;
    if (problem.alibi_slopes.present()) {
      lanes.slope[lane] = *problem.alibi_slopes.at<const float>(unit.batch, 0, head);
    }
    if (problem.dropout.active()) {
      lanes.random[lane] = DropoutStream::of(problem.dropout, unit.batch, head);
    }
    if (lane + 1 < count && ++member == unit.group) {
      member = 0;
      ++query;
    }
  }
  lanes.seen_by_all = unit.band.seen_by_all<false>({lanes.query[0], query + 1});
}

Range blocks_shown(const Problem& problem, const Unit& unit, const LaneBlock& block) {
  constexpr int32_t kLastBlock = kMaxSequence / kKeyBlock;
  const TileMask& mask = problem.tile_mask;
  if (!mask.is_listed() || unit.list) return {0, kLastBlock};
  const auto tile_of = [&](int64_t lane) {
    return static_cast<int32_t>(lane / unit.group / kMaskTile);
  };
  Range shown{kLastBlock, 0};
  for (int32_t tile = tile_of(block.first);
       block.count > 0 && tile <= tile_of(block.first + block.count - 1); ++tile) {
    for (int32_t member = 0; member < unit.group; ++member) {
      const Range list =
          listed_entries(mask, false, unit.batch, unit.kv_head * unit.group + member, tile);
      if (list.empty()) continue;
      shown = {min_of(shown.begin, mask.entries[list.begin].tile),
               max_of(shown.end, min_of(mask.entries[list.end - 1].tile, kLastBlock) + 1)};
    }
  }
  return shown;
}

LaneResult finish_lane(const Problem& problem, const Kernels& kernels, const Lanes& lanes,
                       const Softmax& softmax, int32_t lane) {
  float maximum = softmax.reference[lane];
  float sum = softmax.sum[lane];
  float retained = 1;
  const float sink =
      problem.sinks.present() ? read_sink(kernels, problem, lanes.head[lane]) : -kInfinity;
  if (sink != -kInfinity) {
    const float top = max_of(maximum, sink);
    retained = weight_of(maximum, top);
    sum = sum * retained + weight_of(sink, top);
    maximum = top;
  }
  return sum == 0 ? LaneResult{0, problem.empty_lse}
                  : LaneResult{retained / sum, maximum + std::log(sum)};
}

ScoreOptions::ScoreOptions(const Problem& problem, const Kernels& kernels, Scratch& scratch)
    : problem_(problem),
      kernels_(kernels),
      by_lane_(scratch.matrix(kLanes, kKeyBlock)),
      by_key_(scratch.matrix(kKeyBlock, kLanes)),
      unpacked_bits_(scratch.array<std::array<uint8_t, kKeyBlock>>(kLanes)) {}

bool ScoreOptions::select(const Unit& unit, const Lanes& lanes, Range keys) {
  if (keys.empty()) return false;
  unit_ = &unit;
  lanes_ = &lanes;
  keys_ = overlap(keys, {0, unit.band.keys});
  mask_ = {};
  if (unit.list) return select_listed_keys();
  if (problem_.tile_mask.tiles.present()) return select_mask_tiles();
  if (!problem_.mask.present()) return true;
  const Rows mask = mask_list_.of_scores(problem_.mask, unit, lanes, keys_);
  const int32_t shown = count_shown(mask);
  if (shown < mask.count * mask.columns) mask_ = mask;
  return shown > 0;
}

bool ScoreOptions::select_listed_keys() {
  listed_keys_.fill(KeyList::kSkipped);
  for (int32_t row = 0; row < keys_.size(); ++row) {
    listed_keys_[row] = unit_->key_at(keys_.begin + row);
  }
  return std::ranges::count(listed_keys_, KeyList::kSkipped) < kKeyBlock;
}

// All but the softcap.
void ScoreOptions::apply_to_listed_keys(const Matrix& scores) const {
  const int32_t query = unit_->first_query;
  const bool has_options = problem_.alibi_slopes.present() || problem_.bias.present() ||
                           problem_.mask.present() || problem_.tile_mask.tiles.present();
  for (int32_t row = 0; row < scores.rows; ++row) {
    const int32_t key = listed_keys_[row];
    if (key == KeyList::kSkipped) {
      std::fill_n(scores.row(row), round_up(scores.columns, kLine), -kInfinity);
      continue;
    }
    for (int32_t lane = 0; has_options && lane < lanes_->count; ++lane) {
      const int32_t head = lanes_->head[lane];
      float& score = scores.row(row)[lane];
      if (problem_.alibi_slopes.present()) {
        score -=
            lanes_->slope[lane] * static_cast<float>(std::abs(int64_t{query} + unit_->shift - key));
      }
      if (problem_.bias.present()) {
        score += read_element(kernels_, problem_.bias,
                              address(problem_.bias, unit_->batch, query, head, key));
      }
      if (!mask_shows(problem_, unit_->batch, head, query, key)) score = -kInfinity;
    }
  }
}

bool ScoreOptions::select_mask_tiles() {
  const TileMask& mask = problem_.tile_mask;
  std::array<int32_t, kLanes> states{};
  bool any_shown = false;
  bool all_shown = true;
  for (int32_t lane = 0; lane < lanes_->count; ++lane) {
    const int32_t tile = lanes_->query[lane] / kMaskTile;
    const int32_t twin = lane - unit_->group;  // the same head of the query before
    states[lane] =
        twin >= 0 && lanes_->query[twin] / kMaskTile == tile
            ? states[twin]
            : tile_state(mask, unit_->batch, lanes_->head[lane], tile, keys_.begin / kMaskTile);
    any_shown = any_shown || states[lane] != TileMask::kHidden;
    all_shown = all_shown && states[lane] == TileMask::kVisible;
  }
  if (all_shown || !any_shown) return any_shown;
  for (int32_t lane = 0; lane < lanes_->count; ++lane) {
    std::array<uint8_t, kKeyBlock>& shown = unpacked_bits_[lane];
    unpacked_starts_[lane] = shown.data();
    if (states[lane] < TileMask::kFirstPartial) {
      shown.fill(states[lane] == TileMask::kVisible ? 1 : 0);
      continue;
    }
    const uint32_t* words =
        tile_bits(mask, states[lane], lanes_->query[lane]) + keys_.begin % kMaskTile / 32;
    for (int32_t key = 0; key < keys_.size(); key += 8) {
      // Leaves bit i of the eight, in its place, in byte i.
      const uint64_t eight = words[key / 32] >> (key % 32) & 0xFFU;
      const uint64_t spread = eight * 0x0101010101010101ULL & 0x8040201008040201ULL;
      std::memcpy(&shown[key], &spread, sizeof spread);
    }
  }
  mask_ = {unpacked_starts_.data(), lanes_->count, keys_.size(), 1, DType::kBool};
  return true;
}

// Turns a row for each lane into the layout of the scores. The padding lanes get zeros.
Matrix ScoreOptions::gather(const Rows& rows) {
  const int32_t padded = round_up(rows.count, kGranule);
  kernels_.widen(rows, by_lane_);
  clear(by_lane_.slice(rows.count, padded - rows.count));
  kernels_.transpose(by_lane_.sized(padded, round_up(rows.columns, kGranule)), by_key_);
  return by_key_;
}

bool ScoreOptions::is_plain(const Matrix& scores) const {
  return score_mods_of(problem_).empty() && mask_.count == 0 && !unit_->list &&
         lanes_->seen_by_all.begin <= keys_.begin &&
         keys_.begin + scores.rows <= lanes_->seen_by_all.end;
}

#define OF_FEATURE(field, enumerator, kind) Feature::enumerator,
static_assert(Features{OF_SCORE_MODS(OF_FEATURE)} ==
                  Features{Feature::kSoftcap, Feature::kAlibi, Feature::kBias},
              "ScoreOptions::apply must have every score mod");
#undef OF_FEATURE

void ScoreOptions::apply(const Matrix& scores, const Matrix* derivative) {
  const int32_t first = keys_.begin;
  if (problem_.softcap != 0) kernels_.softcap(scores, problem_.softcap, derivative);
  if (unit_->list) return apply_to_listed_keys(scores);
  if (problem_.alibi_slopes.present()) kernels_.alibi(scores, *lanes_, first, unit_->shift);
  if (problem_.bias.present()) add_term(scores, problem_.bias);
  if (mask_.count > 0) kernels_.hide_where_zero(scores, gather(mask_));

  const auto hide = [&](int32_t begin, int32_t end) {
    if (begin == end) return;
    kernels_.hide_outside_window(scores.slice(begin, end - begin), *lanes_, first + begin);
  };
  const int32_t clear_begin = clamp_to(lanes_->seen_by_all.begin - first, 0, scores.rows);
  const int32_t clear_end = clamp_to(lanes_->seen_by_all.end - first, clear_begin, scores.rows);
  hide(0, clear_begin);
  hide(clear_end, scores.rows);
}

void ScoreOptions::add_term(const Matrix& scores, const Tensor& term) {
  kernels_.add(scores, gather(bias_list_.of_scores(term, *unit_, *lanes_, keys_)));
}

Matrix ScoreOptions::dropout_factors(const Matrix& scores, float kept) {
  const Matrix factors = by_key_.sized(scores.rows, scores.columns);
  const uint32_t threshold = problem_.dropout.threshold;
  if (!unit_->list) {
    kernels_.draw_dropout(factors, *lanes_, keys_.begin, threshold, kept);
    return factors;
  }
  for (int32_t row = 0; row < factors.rows; ++row) {
    for (int32_t lane = 0; lane < round_up(factors.columns, kLine); ++lane) {
      factors.row(row)[lane] =
          lanes_->random[lane].keeps(unit_->first_query, listed_keys_[row], threshold) ? kept : 0;
    }
  }
  return factors;
}

}  // namespace oneflash::cpu
