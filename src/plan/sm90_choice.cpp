#include "plan/sm90_choice.h"

#include <cmath>

#include "core/visibility.h"
#include "kernels/sm90/layout.h"
#include "plan/shared_steps.h"

namespace oneflash::plan {
namespace {

// Measured on an H100: what starting and finishing a tile adds, for each of its rows.
constexpr double kTileCyclesPerRow = 24;
// What is left of the time for delta and dq, where one kernel makes both.
constexpr double kShareWithoutDelta = 0.88;
// The fused backward saves two products for each key that a query sees, and pays for clearing and
// converting the query's float32 sums. This many keys are where it starts to win on an H100. With
// dropout it also saves drawing the mask twice.
constexpr double fused_least_keys(const Problem& problem) {
  if (problem.dropout.active()) return 512;
  return max_of(problem.head_dim, problem.value_dim) <= 64 ? 960 : 1200;
}

// Lengths on the device are unknown here, so a packed batch counts as sequences of the mean length.
Band typical_sequence(const Problem& problem) {
  const auto length = [&](const RowLayout& layout, bool packed) {
    const int32_t mean = layout.rows / max_of(problem.batch, 1);
    return max_of(1, packed ? min_of(layout.longest, mean) : layout.longest);
  };
  return {problem.window, length(problem.queries, problem.queries.packed()),
          length(problem.keys, problem.keys.packed() && !problem.cache.paged())};
}

// The mean of `measure(n)` for n below `count`, from a few samples.
template <typename Measure>
double sampled_mean(int32_t count, Measure measure) {
  const int64_t samples = min_of(count, 8);
  double sum = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    sum += measure(static_cast<int32_t>(count * (2 * sample + 1) / (2 * samples)));
  }
  return sum / static_cast<double>(samples);
}

// For a kernel whose rows are queries.
double estimated_cycles(const Chip& chip, const Problem& problem, const KernelSpec& spec) {
  const Band band = typical_sequence(problem);
  const int32_t tiles = ceil_div(band.queries, spec.rows);
  const int32_t end = round_up(band.queries, sm90_row_step(spec));
  const double blocks = sampled_mean(tiles, [&](int32_t rank) {
    const int32_t first = end - (rank + 1) * spec.rows;
    const Range rows{max_of(first, 0), min_of(first + spec.rows, band.queries)};
    return max_of(1, blocks_touching(band.seen_by_any<false>(rows), spec.columns).size());
  });
  const double rounds =
      static_cast<double>(tiles) * problem.batch * problem.heads / chip.multiprocessors();
  // Tiles of one size finish in whole rounds. Those of many sizes even out, down to the longest.
  const bool uneven = problem.window.bounded() || problem.queries.packed();
  const double longest = blocks_touching(band.keys_of(band.queries - 1), spec.columns).size();
  const double tile_cycles = blocks * spec.step_cycles + kTileCyclesPerRow * spec.rows;
  return max_of((uneven ? rounds : std::ceil(rounds)) * tile_cycles, longest * spec.step_cycles) *
         (making_delta_pays(chip, problem, spec) ? kShareWithoutDelta : 1);
}

double mean_keys_seen(const Band& band) {
  return sampled_mean(band.queries, [&](int32_t query) { return band.keys_of(query).size(); });
}

bool fusing_pays(const Problem& problem) {
  const Band band = typical_sequence(problem);
  // Its workspace pads every sequence to whole blocks.
  constexpr int32_t kLeastQueries = 256;
  return !problem.deterministic && !problem.center_keys && !problem.tile_mask.is_sparse &&
         !problem.bias.present() && !problem.alibi_slopes.present() && problem.softcap == 0.0F &&
         band.queries >= kLeastQueries && mean_keys_seen(band) >= fused_least_keys(problem);
}

}  // namespace

int32_t choose_gqa_splits(const Chip& chip, const Problem& problem) {
  constexpr int32_t kTileKeys = 128;
  // Times are counted in the queries that stream past a tile, which take about 25 ns each.
  constexpr double kTileStart = 64;
  constexpr double kAddingStart = 160;
  const Band band = typical_sequence(problem);
  const int32_t key_tiles = ceil_div(band.keys, kTileKeys);
  const double tiles = static_cast<double>(key_tiles) * problem.batch * problem.kv_heads;
  if (problem.group <= 1 || problem.num_splits == 1 || tiles >= 4 * chip.multiprocessors()) {
    return 1;
  }

  const auto queries = [&](int32_t tile) {
    const Range keys{tile * kTileKeys,
                     tile * kTileKeys + min_of(kTileKeys, band.keys - tile * kTileKeys)};
    return band.seen_by_any<true>(keys).size();
  };
  const double mean = sampled_mean(key_tiles, queries);
  const auto longest = max_of<double>(mean, queries(0));
  const bool uneven = longest > 1.5 * mean || problem.keys.packed();
  const auto time = [&](int32_t parts) {
    const double heads = static_cast<double>(problem.group) / parts;
    const double rounds = tiles * parts / chip.multiprocessors();
    const double tile_time = heads * mean + kTileStart;
    return max_of((uneven ? rounds + 0.5 : std::ceil(rounds)) * tile_time, heads * longest) +
           (parts > 1 ? kAddingStart + 2 * tiles * parts : 0);
  };
  // Parts rule out the fused kernel, which needs a few rounds to hide its clearing and rounding.
  const bool fuses = tiles >= 3 * chip.multiprocessors() && fusing_pays(problem);
  double least = time(1) * (fuses ? 0.85 : 1);
  int32_t best = 1;
  for (int32_t parts = 2; parts <= min_of(problem.group, chip.multiprocessors()); ++parts) {
    if (problem.group % parts != 0 || time(parts) >= least) continue;
    least = time(parts);
    best = parts;
  }
  return best;
}

// It saves a pass over dout and most of the wait for out. But dk's kernel can then no longer fill
// the gaps at the end of dq's, which grow with the length of a tile.
bool making_delta_pays(const Chip& chip, const Problem& problem, const KernelSpec& dq) {
  constexpr double kKeysARoundRepays = 220;
  if (!sm90::can_make_delta(dq) || problem.num_splits == 1) return false;
  const Band band = typical_sequence(problem);
  const double tiles = 1.0 * band.queries * problem.batch * problem.heads / dq.rows;
  return tiles / chip.multiprocessors() >= 2 + mean_keys_seen(band) / kKeysARoundRepays;
}

Overlap choose_overlap(const Chip& chip, const Problem& problem, const Schedule& reader) {
  // Without a counter, the reader's blocks that start late would also end late.
  if (has_index_arrays(problem) || reader.counter == nullptr || reader.most_items() == 0 ||
      problem.keys.longest == 0) {
    return {};
  }
  // A row of delta takes a multiprocessor about as long as 64 scores, and one of V as 160. The late
  // heads must be done before the reader has used up the early ones, which are a quarter.
  const bool backward = problem.is_backward();
  const Band band = typical_sequence(problem);
  const double scores = mean_keys_seen(band) * band.queries;
  const double times_as_long =
      backward ? scores / (64.0 * band.queries) : scores * problem.group / (160.0 * band.keys);
  if (times_as_long < 12) return {};
  const auto parts_of_gpu = static_cast<int64_t>(clamp_to(times_as_long / 5, 3.0, 8.0));

  const int64_t heads = int64_t{problem.batch} * reader.heads;
  const int64_t tiles = reader.slots / problem.batch;
  const int64_t section = reader.section_heads(
      heads, reader.rows_are_keys ? problem.queries.longest : problem.keys.longest);
  const int64_t least_early = max_of(ceil_div<int64_t>(chip.multiprocessors(), tiles), heads / 4);
  const int64_t late = max_of<int64_t>(heads - least_early, 0) / section * section;
  if (2 * late < heads) return {};
  return {late * (backward ? problem.heads : problem.kv_heads) / reader.heads,
          ceil_div<int64_t>(chip.multiprocessors(), parts_of_gpu),
          static_cast<uint32_t>((heads - late) * tiles)};
}

// The kernels that stream a bias are so much quicker that they serve small heads too.
bool streams_bias(const Problem& problem) {
  return problem.bias.dtype == problem.q.dtype && problem.bias.column_stride != 0 &&
         max_of(problem.head_dim, problem.value_dim) <= 128 && problem.keys.longest > 0 &&
         problem.queries.longest > 0;
}

// Options index their arrays by row, so their tiles must not start below row 0.
int32_t sm90_row_step(const KernelSpec& spec) {
  return spec.has(Feature::kMask) ? spec.rows : sm90::kWarpgroupRows;
}

Request sm90_request(const Problem& problem, Job job) {
  const char* family = job == Job::kAny            ? "sm90_forward"
                       : job == Job::kAllGradients ? "sm90_fused"
                                                   : "sm90_backward";
  Request request = Request::of(family, problem.q.dtype, problem, job);
  request.streams_bias = streams_bias(problem);
  return request;
}

const Kernel* choose_sm90_kernel(const Chip& chip, const Problem& problem, Job job) {
  if (job == Job::kAllGradients && !fusing_pays(problem)) return nullptr;
  // With num_splits == 1, a sequence's bits may not depend on its batch.
  const Kernel* best = select(chip, sm90_request(problem, job), [&](const KernelSpec& spec) {
    return problem.num_splits == 1 ? 0 : estimated_cycles(chip, problem, spec);
  });
  const bool too_wide = best != nullptr && best->spec.adds_dq &&
                        best->spec.head_dim >= 2 * max_of(problem.head_dim, 64);
  return too_wide ? nullptr : best;
}

}  // namespace oneflash::plan
