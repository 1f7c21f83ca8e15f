#include "plan/split_kv.h"

#include <bit>

#include "plan/shared_steps.h"
#include "plan/wide.h"

namespace oneflash::plan {
namespace {

constexpr int32_t kMostRoundsOfPartials = 4;  // so the workspace follows the GPU's size alone
constexpr int32_t kLeastStepsOfSplit = 2;

// The divisor of the GQA group that needs the fewest tiles, and of those the largest.
int32_t heads_to_pack(const CostModel& model, const Kernel& kernel) {
  const Problem& problem = model.problem();
  // These come for whole tiles of one head.
  if (problem.dropout.active() || problem.mask.present() || problem.tile_mask.tiles.present() ||
      kernel.spec.streams_bias || (problem.bias_is_per_key() && problem.bias.head_stride != 0)) {
    return 1;
  }
  int32_t best = 1;
  int64_t fewest = INT64_MAX;
  for (int32_t heads = min_of(problem.group, GqaPacking::kUnitRows); heads > 1; --heads) {
    if (problem.group % heads != 0) continue;
    const int64_t tiles = int64_t{problem.group / heads} *
                          ceil_div(model.sequence().queries, TileShape::of(kernel, heads).tokens);
    if (tiles < fewest) best = heads;
    fewest = min_of(fewest, tiles);
  }
  return best;
}

// With lengths on the device, any sequence may have few queries and many keys. Self-attention that
// fills the GPU is spared the combine: its long sequences have many tiles.
bool may_need_splits(const CostModel& model, const Tiles& tiles, int32_t slots) {
  return model.problem().batch <= common::kMostSequencesToSplit &&
         tiles.most_steps >= 4 * kLeastStepsOfSplit &&
         (has_mostly_keys(model.sequence()) || model.problem().cache.paged() ||
          tiles.count < slots);
}

// Only the last, partly filled round of tiles is split, so that it fills whole rounds.
void offer_splits(const CostModel& model, Contest& contest, Choice choice) {
  const Tiles tiles = model.tiles_of(*choice.kernel, choice.packed_heads);
  const int32_t slots = model.slots_of(*choice.kernel);
  const bool on_device = has_index_arrays(model.problem());
  choice.splits_on_device = on_device && may_need_splits(model, tiles, slots);
  contest.offer(choice);
  if (on_device != choice.splits_on_device || tiles.count < 1 || tiles.count > 12 * slots) return;
  const auto count = static_cast<int32_t>(tiles.count);
  const int32_t tail = tiles.even && !on_device ? count % slots : count;
  const int32_t most =
      min_of(static_cast<int32_t>(tiles.most_steps) / kLeastStepsOfSplit, SplitKv::kMostSplits);
  choice.split_tiles = tail;
  for (int32_t rounds = 1; tail != 0 && rounds <= kMostRoundsOfPartials; ++rounds) {
    const int32_t splits = min_of(rounds * slots / tail, most);
    if (splits <= choice.splits) continue;
    choice.splits = splits;
    contest.offer(choice);
  }
}

}  // namespace

void offer_forward(const CostModel& model, Contest& contest, Path path, const Kernel& kernel) {
  Choice choice{path, &kernel};
  if (!kernel.spec.split_kv || model.problem().num_splits == 1) return contest.offer(choice);
  offer_splits(model, contest, choice);
  choice.packed_heads = heads_to_pack(model, kernel);
  if (choice.packed_heads > 1) offer_splits(model, contest, choice);
}

Schedule forward_schedule(Builder& builder, const Problem& problem, const Choice& choice) {
  const KernelSpec& spec = choice.kernel->spec;
  const TileShape shape = TileShape::of(*choice.kernel, choice.packed_heads);
  Schedule schedule = order_tiles(builder.chip(), problem,
                                  {shape.tokens, false, shape.row_step, choice.packed_heads});
  SplitKv& split_kv = schedule.split_kv;
  if (schedule.most_items() == 0) return schedule;
  if (choice.splits_on_device) {
    split_kv.capacity =
        kMostRoundsOfPartials * CostModel(builder.chip(), problem).slots_of(*choice.kernel);
    split_kv.listed = builder.allocate<uint32_t>(1 + split_kv.capacity);
    schedule.slots += split_kv.capacity / schedule.heads;
  } else if (choice.splits > 1) {
    split_kv.tiles = choice.split_tiles;
    split_kv.count = choice.splits;
    split_kv.capacity = choice.split_tiles * choice.splits;
  }
  if (split_kv.capacity != 0) {
    split_kv.partials = builder.allocate<float>(int64_t{split_kv.capacity} * spec.rows *
                                                SplitKv::row_floats(spec.value_dim));
  }
  return schedule;
}

void combine_splits(Builder& builder, const Problem& problem, const Choice& choice,
                    const Schedule& schedule) {
  constexpr int64_t kBlocksPerMultiprocessor =
      common::CombineLayout<KernelSpec{}>::kBlocksPerMultiprocessor;
  const SplitKv& split_kv = schedule.split_kv;
  if (split_kv.partials == nullptr) return;
  const KernelSpec& spec = choice.kernel->spec;
  const int32_t strips = ceil_div(problem.value_dim, common::CombineParams::kStripColumns);
  const int64_t tiles = split_kv.listed != nullptr ? split_kv.capacity : split_kv.tiles;
  const uint32_t ways = std::bit_ceil(ceil_div<uint32_t>(split_kv.count, 2));
  const int64_t blocks =
      tiles * ceil_div<int64_t>(spec.rows * strips * 4 * int64_t{ways}, DefaultLayout::kThreads);
  // The persistent kernels let it start only when all before them has ended.
  const bool follows_persistent = choice.path == Path::kSm90 || is_wide(*choice.kernel);
  builder.launch(builder.helper("combine", problem.out.dtype),
                 min_of(blocks, kBlocksPerMultiprocessor * builder.chip().multiprocessors()),
                 common::CombineParams{problem, schedule, dense_order_of(problem, schedule),
                                       spec.rows, spec.value_dim, Divisor(strips)},
                 follows_persistent ? Dependency::kEarlyItems : Dependency::kSerial);
}

}  // namespace oneflash::plan
