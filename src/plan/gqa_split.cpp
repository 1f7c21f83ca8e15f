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
      parts_(choice.gqa_splits * choice.query_splits) {
  if (parts_ == 1) return;
  parted_.kv_heads *= choice.gqa_splits;
  parted_.group /= choice.gqa_splits;
  const auto allocate = [&](int32_t columns) {
    return allocate_tensor(
        builder, DType::kF32,
        extents_of(problem.keys, problem.kv_heads * parts_, round_up(columns, padding())));
  };
  parted_.grad.dk = allocate(problem.head_dim);
  parted_.grad.dv = allocate(problem.value_dim);
}

void GqaSplit::finish() const {
  if (parts_ == 1) return;
  const Extents dk = extents_of(whole_.keys, whole_.kv_heads, whole_.head_dim);
  const Extents dv = extents_of(whole_.keys, whole_.kv_heads, whole_.value_dim);
  const int64_t pieces = dk.vectors() * max_of(dk.columns, dv.columns) / 8;
  builder_.launch(
      builder_.helper("sm90_gqa_reduce", whole_.grad.dk.dtype),
      2 * builder_.strided_grid(pieces, DefaultLayout::kThreads),
      sm90::GqaReduceParams{
          {{parted_.grad.dk, whole_.grad.dk, dk}, {parted_.grad.dv, whole_.grad.dv, dv}}, parts_},
      Dependency::kPdl);
}

}  // namespace oneflash::plan
