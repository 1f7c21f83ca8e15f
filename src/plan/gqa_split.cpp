#include "plan/gqa_split.h"

#include "kernels/sm90/layout.h"

namespace oneflash::plan {

void offer_gqa_splits(const CostModel& model, Contest& contest, Choice choice) {
  constexpr int32_t kEnoughRounds = 6;
  const Problem& problem = model.problem();
  const int32_t multiprocessors = model.chip().multiprocessors();
  const double tiles = model.tiles_of(choice.dk != nullptr ? *choice.dk : *choice.kernel).count;
  const auto are_plenty = [&] {
    return tiles * choice.gqa_splits * choice.query_splits >= kEnoughRounds * multiprocessors;
  };
  for (; choice.gqa_splits <= min_of(problem.group, multiprocessors); ++choice.gqa_splits) {
    if (problem.group % choice.gqa_splits != 0) continue;
    contest.offer(choice);
    if (are_plenty()) return;
  }
  if (!choice.kernel->spec.adds_dq || has_index_arrays(problem) ||
      problem.group > multiprocessors) {
    return;
  }
  constexpr int32_t kLeastSteps = 2;
  choice.gqa_splits = problem.group;
  for (double steps = model.tiles_of(*choice.kernel, problem.group).mean_steps / 2;
       steps >= kLeastSteps && !are_plenty(); steps /= 2) {
    choice.query_splits *= 2;
    contest.offer(choice);
  }
}

GqaSplit::GqaSplit(Builder& builder, const Problem& problem, const Choice& choice)
    : builder_(builder),
      whole_(problem),
      parted_(problem),
      is_split_(choice.gqa_splits * choice.query_splits > 1),
      copies_(choice.kernel->spec.adds_dq ? 1 : choice.gqa_splits) {
  if (!is_split_) return;
  parted_.kv_heads *= choice.gqa_splits;
  parted_.group /= choice.gqa_splits;
  // Side by side, so that one run of zeros covers both.
  const int32_t dk_columns = round_up(problem.head_dim, padding());
  const Extents extents = extents_of(problem.keys, problem.kv_heads * copies_,
                                     dk_columns + round_up(problem.value_dim, padding()));
  Gradients& grad = parted_.grad;
  grad.dk = grad.dv = allocate_tensor(builder, DType::kF32, extents);
  grad.dv.data = static_cast<float*>(grad.dk.data) + dk_columns;
  if (choice.kernel->spec.adds_dq) {
    sums_ = {grad.dk.data, extents.vectors() * extents.columns * 4 / common::Zeros::kPieceBytes};
  }
}

Problem GqaSplit::results() const {
  Problem results = parted_;
  results.kv_heads = whole_.kv_heads * copies_;
  return results;
}

void GqaSplit::finish() const {
  if (!is_split_) return;
  const Extents dk = extents_of(whole_.keys, whole_.kv_heads, whole_.head_dim);
  const Extents dv = extents_of(whole_.keys, whole_.kv_heads, whole_.value_dim);
  const int64_t pieces = dk.vectors() * max_of(dk.columns, dv.columns) / 8;
  builder_.launch(
      builder_.helper("sm90_gqa_reduce", whole_.grad.dk.dtype),
      2 * builder_.strided_grid(pieces, DefaultLayout::kThreads),
      sm90::GqaReduceParams{
          {{parted_.grad.dk, whole_.grad.dk, dk}, {parted_.grad.dv, whole_.grad.dv, dv}}, copies_},
      Dependency::kPdl);
}

}  // namespace oneflash::plan
