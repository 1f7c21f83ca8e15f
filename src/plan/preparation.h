// The one launch that completes the schedules of a pass, clears its counters, and fills the rows of
// its outputs that no tile will write. See kernels/common/prepare.cuh and prepare_splits.cuh.
#pragma once

#include <initializer_list>

#include "plan/gqa_split.h"
#include "plan/preliminary.h"

namespace oneflash::plan {

class Preparation {
 public:
  Preparation(Builder& builder, const Problem& problem) : builder_(builder), params_{problem} {}

  // The outputs on its side are out and lse, dq and delta, or dk and dv. `costs` serve splits that
  // the device chooses.
  void add(Schedule& schedule, const common::SplitCosts& costs = {});
  // For tiles of the parts' keys.
  void add(Schedule& schedule, const GqaSplit& parts);

  // They start at zero. Only one of these two may be called, and once.
  uint32_t* allocate_counters(int64_t count);
  // Lets thread blocks claim their tiles, unless each has only one.
  void give_counters(std::initializer_list<Schedule*> schedules, int cluster_blocks = 1);

  // On Hopper, where the device chooses splits: asks L2 for some of the keys and values meanwhile.
  void prefetch_keys();

  void launch();
  // With nothing but counters to prepare, it leaves those to the launch of delta, which follows.
  void launch(Preliminary<common::DeltaParams>& delta) {
    params_.side_count == 0 ? delta.also_clear(params_.counters) : launch();
  }

 private:
  void add_side(Schedule& schedule, const Problem& problem, int32_t padding);

  Builder& builder_;
  common::PrepareParams params_;
};

// A whole schedule, for a kernel that claims no tiles.
Schedule schedule_tiles(Builder& builder, const Problem& problem, const TileOrder& order);

// The filling alone.
void fill_unused_rows(Builder& builder, const Problem& problem, bool of_keys = false);

// The same for the tangents of out and lse.
void fill_unused_tangents(Builder& builder, const Problem& problem);

}  // namespace oneflash::plan
