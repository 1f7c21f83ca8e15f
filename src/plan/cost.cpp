#include "plan/cost.h"

#include <cmath>
#include <numeric>

#include "core/error.h"
#include "kernels/decode/layout.h"
#include "kernels/sm90/layout.h"
#include "plan/tuning.h"

namespace oneflash::plan {
namespace {

// The constants are numbered: first these, then each kernel's step and tile.
enum Time {
#define OF_ENUMERATOR(name, value) name,
  OF_TIMES(OF_ENUMERATOR)
#undef OF_ENUMERATOR
      kFirstKernelTime
};
#define OF_VALUE(name, value) value,
constexpr double kTimes[] = {OF_TIMES(OF_VALUE)};
#undef OF_VALUE
#define OF_NAME(name, value) #name,
constexpr const char* kTimeNames[] = {OF_TIMES(OF_NAME)};
#undef OF_NAME
constexpr int kConstants = kFirstKernelTime + 2 * std::size(tuning::kKernelTimes);
constexpr double kRaise = 1e-4;

bool is_hopper(const Kernel& kernel) { return kernel.family.starts_with("sm90"); }

Time time_of_gigaflop(const Kernel& kernel) {
  if (is_hopper(kernel) || kernel.family.starts_with("wgmma")) return kHopperGigaflop;
  return kernel.family.starts_with("simt") ? kFmaGigaflop : kBlockwiseGigaflop;
}

// Unless a packed batch may be speculative decode, with the same few tokens for each sequence, most
// of its sequences have one.
bool is_mixed(const Problem& problem) {
  constexpr int32_t kMostDrafted = 8;
  const int32_t batch = max_of(problem.batch, 1);
  const int32_t tokens = problem.queries.rows;
  return problem.queries.packed() && (tokens % batch != 0 || tokens / batch > kMostDrafted);
}

// Two limits that overlap, but not perfectly: the norm of that order, a power of two.
double slower_of(double first, double second, int order = 4) {
  for (int power = 1; power < order; power *= 2) {
    first *= first;
    second *= second;
  }
  double sum = first + second;
  for (int power = 1; power < order; power *= 2) sum = std::sqrt(sum);
  return sum;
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

// The columns that the GEMMs of a step sum over or produce.
int32_t gemm_columns(const KernelSpec& spec, const Problem& problem) {
  const int32_t qk = spec.head_dim != 0 ? spec.head_dim : problem.head_dim;
  const int32_t vdo = spec.head_dim != 0 ? spec.value_dim : problem.value_dim;
  if (spec.paired || (!spec.dq && !spec.rows_are_keys())) return qk + vdo;
  return qk + (spec.dq || spec.dk ? vdo + qk : 0) + (spec.dv ? vdo : 0) + (spec.adds_dq ? qk : 0);
}

// With indices, each query has tiles of its own: its heads by its list.
Tiles tiles_of_lists(const KernelSpec& spec, const Problem& problem, int32_t queries) {
  const bool by_keys = spec.rows_are_keys();
  const int32_t tiles = ceil_div(by_keys ? problem.index_count : problem.group, spec.rows);
  const double steps = ceil_div(by_keys ? problem.group : problem.index_count, spec.columns);
  return {1.0 * problem.batch * queries * problem.kv_heads * tiles, steps, steps, true};
}

}  // namespace

Band typical_sequence(const Problem& problem) {
  const auto length = [&](const RowLayout& layout, bool packed) {
    const int32_t mean = ceil_div(layout.rows, max_of(problem.batch, 1));
    return max_of(1, packed ? min_of(layout.longest, mean) : layout.longest);
  };
  return {problem.window, length(problem.queries, problem.queries.packed()),
          length(problem.keys, problem.keys.packed() && !problem.cache.paged())};
}

bool shares_lines(const Problem& problem) {
  constexpr int32_t kLineBytes = 128;
  return problem.head_dim * bytes_of(problem.q.dtype) % kLineBytes != 0;
}

// Each L2 half keeps its own copy of what both read, and the outputs pass through as well.
int32_t rows_that_fit_l2(const Chip& chip, const Problem& problem) {
  const int64_t row_bytes =
      int64_t{problem.head_dim + problem.value_dim} * bytes_of(problem.k.dtype);
  return static_cast<int32_t>(chip.l2_bytes() / 3 / row_bytes);
}

int64_t decode_rows(const Problem& problem) {
  return int64_t{typical_sequence(problem).queries} * problem.group;
}

int32_t decode_row_tiles(const Problem& problem) {
  return static_cast<int32_t>(
      ceil_div<int64_t>(is_mixed(problem) ? problem.group : decode_rows(problem), decode::kRows));
}

TileShape TileShape::of(const Kernel& kernel, int32_t packed_heads) {
  const KernelSpec& spec = kernel.spec;
  const int32_t unit = GqaPacking::kUnitRows / packed_heads;
  const int32_t tokens = packed_heads == 1 ? spec.rows : spec.rows / GqaPacking::kUnitRows * unit;
  // Options index their arrays by row, so their tiles must not start below row 0.
  // Tiles that fit the blocks evenly stay aligned with them, so that a window cuts the fewest.
  const bool from_the_end = is_hopper(kernel) && !spec.has(Feature::kBlockMask) &&
                            max_of(tokens, spec.columns) % min_of(tokens, spec.columns) != 0;
  return {tokens, from_the_end ? unit : tokens};
}

CostModel::CostModel(const Chip& chip, const Problem& problem)
    : chip_(chip), problem_(problem), sequence_(typical_sequence(problem)) {}

double CostModel::constant(int index) const {
  const int place = index - kFirstKernelTime;
  const double value = place < 0        ? kTimes[index]
                       : place % 2 == 0 ? tuning::kKernelTimes[place / 2].step
                                        : tuning::kKernelTimes[place / 2].tile;
  return index == raised_ ? value + kRaise : value;
}

double CostModel::step_time(const Kernel& kernel) const {
  const KernelSpec& spec = kernel.spec;
  const bool is_decode = spec.rows == 0;
  const int64_t rows =
      spec.fma ? round_up<int64_t>(decode_rows(problem_), decode::kBandRows) : decode::kRows;
  const double scores = is_decode ? min_of<double>(static_cast<double>(rows), decode::kRows) *
                                        decode::block_keys(spec)
                                  : 1.0 * spec.rows * spec.columns;
  const int row = chip_.times_row(kernel);
  double time =
      row >= 0 ? constant(kFirstKernelTime + 2 * row)
               : constant(time_of_gigaflop(kernel)) * 2e-9 * scores * gemm_columns(spec, problem_);
  if (problem_.dropout.active() || !score_mods_of(problem_).empty()) {
    time += constant(kOptionsMegascore) * 1e-6 * scores;
  }
  if (kernel.family.starts_with("mma_short") && problem_.bias.present() &&
      !problem_.bias_is_per_key()) {
    // The rows of a short bias share lines. As they grow, each load gets a line for every row.
    const double apart = clamp_to((problem_.keys.longest - 64) / 128.0, 0.0, 1.0);
    time += constant(kBiasLinesMegascore) * 1e-6 * scores * apart;
  }
  if (is_hopper(kernel) && problem_.head_dim % 16 != 0) {
    const double bytes = 2.0 * spec.columns * (problem_.head_dim + problem_.value_dim);
    time = slower_of(time, constant(kOddHeadMegabyte) * 1e-6 * bytes, 16);
  }
  return time;
}

double CostModel::tile_time(const Kernel& kernel) const {
  const int row = chip_.times_row(kernel);
  const double finding = is_hopper(kernel) && problem_.queries.packed() ? constant(kListedTile) : 0;
  if (row >= 0) return constant(kFirstKernelTime + 2 * row + 1) + finding;
  if (kernel.spec.fma) return 2 * constant(kTile);  // as decode's other kernels with options
  return constant(kTile) * max_of(kernel.spec.rows, 32) / 128 + finding;
}

int32_t CostModel::slots_of(const Kernel& kernel) const {
  constexpr int kRegisters = 65536;
  const int blocks =
      is_hopper(kernel) ? 1 : max_of(kernel.spec.blocks, kRegisters / 256 / kernel.threads);
  return chip_.multiprocessors() * min_of(chip_.resident_blocks(kernel), blocks);
}

// From the tiles of a sequence of the mean length, which fills `filled` of them.
Tiles CostModel::of_uneven_lengths(Tiles tiles, const KernelSpec& spec, double filled) const {
  // A sequence ends in the middle of a tile on average, and most tokens are in the long ones.
  // Over a cache, most are decodes, which leave nearly a whole tile idle.
  const bool paged = problem_.cache.paged();
  tiles.count = max_of(1.0, filled + (paged ? 1 - 1.0 / problem_.batch : 0.5));
  if (!paged && problem_.window.left >= sequence_.keys) {
    tiles.mean_steps *= min_of(1.8, 0.8 + 0.35 * problem_.batch);
    tiles.most_steps *= min_of(4.5, 0.5 + 0.5 * problem_.batch);
  }
  // The device splits the tallest tiles more often, and their partial results are the largest.
  if (paged && spec.rows > 128 && spec.value_dim >= 128) tiles.mean_steps *= 1.2;
  return tiles;
}

Tiles CostModel::tiles_of(const Kernel& kernel, int32_t heads) const {
  const KernelSpec& spec = kernel.spec;
  const bool by_keys = spec.rows_are_keys();
  if (problem_.indices.present()) return tiles_of_lists(spec, problem_, sequence_.queries);
  const TileShape shape = TileShape::of(kernel, by_keys ? 1 : heads);
  const int32_t length = by_keys ? sequence_.keys : sequence_.queries;
  const int32_t tiles = ceil_div(length, shape.tokens);
  const int32_t start = by_keys ? 0 : round_up(length, shape.row_step) - tiles * shape.tokens;
  const auto seen = [&](int32_t tile) {
    const int32_t first = start + tile * shape.tokens;
    const Range rows{max_of(first, 0), min_of(first + shape.tokens, length)};
    return by_keys ? sequence_.seen_by_any<true>(rows) : sequence_.seen_by_any<false>(rows);
  };
  const auto steps = [&](int32_t tile) {
    return max_of(1, blocks_touching(seen(tile), spec.columns).size());
  };
  double mean = steps(0);
  double most = mean;
  if (problem_.window.bounded() && tiles > 1) {
    // Samples of many tiles could all meet the blocks' edges alike, so there the mean excess
    // counts.
    const double excess = 0.5 * (1 - 1.0 * std::gcd(shape.tokens, spec.columns) / spec.columns) *
                          (problem_.window.left < sequence_.keys ? 2 : 1);
    mean = tiles <= 8
               ? sampled_mean(tiles, steps)
               : excess + sampled_mean(tiles, [&](int32_t tile) { return seen(tile).size(); }) /
                              spec.columns;
    most = max_of<double>(mean, max_of(steps(0), steps(tiles - 1)));
  }
  if (problem_.tile_mask.is_sparse) {
    constexpr double kShownTiles = 8;  // typically; see ONEFLASH_SPARSE_MASK
    mean = most = min_of(mean, kShownTiles * kMaskTile / spec.columns);
  }
  const bool packed = problem_.queries.packed() && problem_.batch > 1;
  Tiles own{1.0 * tiles, mean, most};
  if (packed && (by_keys || length > 1)) {
    own = of_uneven_lengths(own, spec, (length - 1.0) / shape.tokens);
  }
  const double passes = by_keys ? 1.0 * problem_.group / heads : 1;
  const double streams = 1.0 * problem_.batch * problem_.kv_heads * (by_keys ? heads : 1);
  const double count =
      kernel.cluster_blocks * own.count * (by_keys ? streams : streams * problem_.group / heads);
  if (problem_.mask.present() && problem_.mask.row_stride != 0) {
    own.mean_steps *= 0.6;  // likely causal
  }
  const int32_t fitting =
      rows_that_fit_l2(chip_, problem_) / (by_keys ? sequence_.queries : sequence_.keys);
  return {count,
          own.mean_steps * passes,
          own.most_steps * passes,
          !packed && own.most_steps <= 1.25 * own.mean_steps,
          min_of(1.0, max_of(fitting, 1) / streams),
          packed};
}

// What tiles of keys stream from memory, and not L2, because the GQA groups of a section outgrow
// it.
double CostModel::missed_bytes(const Kernel& kernel, int32_t gqa_splits) const {
  const Tiles tiles = tiles_of(kernel, gqa_splits);
  // Tiles that start together stay in step, and share what they read.
  if (tiles.even || problem_.window.left < sequence_.keys) return 0;
  const int32_t columns = problem_.head_dim * (kernel.spec.adds_dq ? 3 : 1) + problem_.value_dim;
  const double in_use = tiles.section * query_bytes(columns, 2);
  const double late = max_of(0.0, tiles.count - chip_.multiprocessors());
  return late * tiles.mean_steps * kernel.spec.columns * columns * 2 *
         max_of(0.0, 1 - static_cast<double>(chip_.l2_bytes()) / in_use);
}

double CostModel::work(const Kernel& kernel, const Tiles& tiles) const {
  return tiles.count * (tiles.mean_steps * step_time(kernel) + tile_time(kernel)) /
         chip_.multiprocessors();
}

double CostModel::makespan(const Kernel& kernel, const Tiles& tiles, double extra_per_tile) const {
  const double step = step_time(kernel);
  const double tile = tile_time(kernel) + extra_per_tile;
  const double mean = tiles.mean_steps * step + tile;
  const double rounds = tiles.count / chip_.multiprocessors();
  // A thread block that has a multiprocessor to itself is faster, but not in proportion.
  const double latency = std::sqrt(1.0 * slots_of(kernel) / chip_.multiprocessors());
  const double longest = (tiles.most_steps * step + tile) * latency;
  if (tiles.even) return max_of(std::ceil(rounds) * mean, longest);
  // The last section's longest tile starts only when the sections before it have been handed out.
  const double before = tiles.longest_first ? 0 : (1 - tiles.section) * rounds * mean;
  return slower_of((rounds + 0.25) * mean, longest + before, 16);
}

double CostModel::memory_time(double bytes, int rate) const {
  const double cached = min_of(bytes, tuning::kCachedBytes);
  return 1e-6 * (cached * constant(kCachedMegabyte) + (bytes - cached) * constant(rate));
}

double CostModel::query_bytes(int32_t columns, int32_t element_bytes) const {
  return 1.0 * problem_.batch * sequence_.queries * problem_.heads * columns * element_bytes;
}

double CostModel::key_bytes() const {
  const int32_t columns =
      problem_.head_dim + (problem_.values_are_in_keys() ? 0 : problem_.value_dim);
  return 1.0 * problem_.batch * sequence_.seen_by_any<false>({0, sequence_.queries}).size() *
         problem_.kv_heads * columns * bytes_of(problem_.k.dtype);
}

double CostModel::delta_bytes() const {
  return query_bytes(2 * problem_.value_dim, bytes_of(problem_.out.dtype));
}

// Of one partial result, of which only the rows in use are moved.
double CostModel::partial_bytes(const Choice& choice) const {
  const KernelSpec& spec = choice.kernel->spec;
  return 4.0 * spec.value_dim *
         min_of(1.0 * spec.rows, 1.0 * sequence_.queries * choice.packed_heads);
}

double CostModel::decode(const Choice& choice) const {
  const Kernel& kernel = *choice.kernel;
  const int32_t keys = sequence_.seen_by_any<false>({0, sequence_.queries}).size();
  const double steps = max_of(1, ceil_div(keys, decode::block_keys(kernel.spec)));
  const double row_tiles = decode_row_tiles(problem_);
  // A mixed batch's prefills go 16 rows at a time, and tend to have more keys than the rest.
  const double further = problem_.queries.rows - problem_.batch;  // tokens, past one a sequence
  const double prefill =
      is_mixed(problem_) ? max_of(0.0, further * problem_.group / decode::kRows) : 0;
  const double segments = (problem_.batch * row_tiles + 4 * prefill) * problem_.kv_heads;
  const double slots = slots_of(kernel);
  double time = constant(kDecodeLaunch);
  double compute = makespan(kernel, {segments, steps, steps, true});
  if (choice.splits > 1) {
    const double used = min_of(1.0, choice.splits * row_tiles * problem_.kv_heads / slots);
    compute = (segments * steps * step_time(kernel) + (segments + slots) * tile_time(kernel)) /
              (used * chip_.multiprocessors());
    time += constant(kHelperLaunch);
  }
  const double bytes = key_bytes() + query_bytes(problem_.head_dim + problem_.value_dim, 2);
  const double reread = constant(kRereadMegabyte) * 1e-6 * key_bytes() * (row_tiles - 1);
  return time + slower_of(compute, memory_time(bytes, kDecodeMegabyte) + reread);
}

double CostModel::forward(const Choice& choice) const {
  const Kernel& kernel = *choice.kernel;
  Tiles tiles = tiles_of(kernel, choice.packed_heads);
  double time = constant(is_hopper(kernel) ? kHopperLaunch : kBlockwiseLaunch);
  double compute = 0;
  if (choice.splits > 1) {
    const double partials = 1.0 * choice.split_tiles * choice.splits;
    const double whole = tiles.count - choice.split_tiles;
    if (whole >= 1) {
      compute = makespan(kernel, {whole, tiles.mean_steps, tiles.most_steps, tiles.even});
    }
    tiles = {partials, tiles.mean_steps / choice.splits,
             std::ceil(tiles.most_steps / choice.splits), tiles.even};
    time += constant(kPartialMegabyte) * 1e-6 * partials * partial_bytes(choice);
  }
  if (choice.splits > 1 || choice.splits_on_device) time += constant(kCombineLaunch);
  compute += makespan(kernel, tiles);
  const double bytes = key_bytes() + query_bytes(problem_.head_dim + problem_.value_dim,
                                                 bytes_of(problem_.out.dtype));
  if (is_hopper(kernel) && shares_lines(problem_) && kernel.spec.columns > 96 &&
      sequence_.keys > tuning::kMostKeysToIgnoreSharedLines && has_mostly_keys(sequence_)) {
    time += constant(kSharedLinesMegabyte) * 1e-6 * key_bytes();
  }
  return time + slower_of(compute, memory_time(bytes, kMemoryMegabyte));
}

// The kernels' own time. Each separate one fills the gaps at the end of the one before, unless it
// must wait for delta from that.
double CostModel::hopper_backward(const Choice& choice) const {
  const Kernel& first = *choice.kernel;
  if (first.spec.adds_dq) {
    Tiles tiles = tiles_of(first, choice.gqa_splits);
    tiles.count *= choice.query_splits;
    tiles.mean_steps /= choice.query_splits;
    tiles.most_steps = std::ceil(tiles.most_steps / choice.query_splits);
    // No tile runs beside the clearing of the first heads' sums, or the rounding of the last ones'.
    const double exposed =
        min_of(1.0, max_of(chip_.multiprocessors() / tiles.count, tiles.even ? 0 : tiles.section));
    const bool is_packed = problem_.queries.packed() && problem_.batch > 1;
    const double megabyte =
        constant(kDqSumsMegabyte) + exposed * constant(kExposedMegabyte) +
        (is_packed && first.spec.head_dim > 64 ? constant(kPackedSumsMegabyte) : 0);
    return makespan(first, tiles) + constant(kFusedTail) +
           megabyte * 1e-6 * query_bytes(max_of(first.spec.head_dim, 64), 4) +
           constant(kMissedMegabyte) * 1e-6 * missed_bytes(first, choice.gqa_splits);
  }
  const Tiles dq = tiles_of(first);
  const Kernel& last = choice.dv != nullptr ? *choice.dv : *choice.dk;
  const Tiles dk = tiles_of(*choice.dk, choice.gqa_splits);
  Tiles ending = choice.dv != nullptr ? tiles_of(last, choice.gqa_splits) : dk;
  const double middle = choice.dv != nullptr ? work(*choice.dk, dk) : 0;
  if (choice.makes_delta) {
    return makespan(first, dq, constant(kOwnDeltaTile) * first.spec.value_dim / 128) + middle +
           makespan(last, ending);
  }
  // A thread block that finds no idle multiprocessor has a tile of its own all the same.
  const double idle =
      std::ceil(dq.count / chip_.multiprocessors()) * chip_.multiprocessors() - dq.count;
  const bool ends_late = dq.even && ending.even && ending.count > idle;
  const double late = ends_late ? ending.mean_steps * step_time(last) + tile_time(last) : 0;
  return max_of(makespan(first, dq) + late, work(first, dq) + middle + makespan(last, ending));
}

double CostModel::backward(const Choice& choice) const {
  const Kernel& kernel = *choice.kernel;
  const bool hopper = is_hopper(kernel);
  const int32_t element_bytes = bytes_of(problem_.q.dtype);
  double time = 0;
  double compute = hopper ? hopper_backward(choice) : 0;
  double bytes = 0;
  for (const Kernel* each : {choice.kernel, choice.dk, choice.dv}) {
    if (each == nullptr) continue;
    time += constant(hopper ? kHopperLaunch : kBlockwiseLaunch);
    if (!hopper) {
      compute += makespan(*each, tiles_of(*each, each == &kernel ? 1 : choice.gqa_splits));
    }
    const bool makes_dq = each->spec.dq || each->spec.adds_dq;
    bytes +=
        key_bytes() * (each->spec.rows_are_keys() ? 2 : 1) +
        query_bytes(problem_.head_dim * (makes_dq ? 2 : 1) + problem_.value_dim, element_bytes);
  }
  if (!hopper && choice.dk == nullptr && !kernel.spec.owns_dq) {  // cleared, added to and rounded
    time += 2 * constant(kHelperLaunch) +
            memory_time(query_bytes(kernel.spec.head_dim, 14), kMemoryMegabyte);
  }
  if (choice.makes_delta) {
    bytes += delta_bytes() / 2;
    if (problem_.subtracts_mean_key) time += constant(kHelperLaunch);
  } else {
    time += constant(kHelperLaunch) + memory_time(delta_bytes(), kMemoryMegabyte);
  }
  if (const int32_t parts = choice.gqa_splits * choice.query_splits; parts > 1) {
    const bool adds = kernel.spec.adds_dq;
    time += constant(kHelperLaunch) +
            constant(adds ? kAddedMegabyte : kGqaSplitMegabyte) * 1e-6 * 2 * key_bytes() * parts;
    if (adds) time += memory_time(4 * key_bytes(), kMemoryMegabyte);  // cleared, and read
  }
  return time + slower_of(compute, memory_time(bytes, kMemoryMegabyte));
}

double CostModel::microseconds(const Choice& choice) const {
  if (choice.is_decode()) return decode(choice);
  return problem_.is_backward() ? backward(choice) : forward(choice);
}

common::SplitCosts CostModel::split_costs(const Choice& choice) const {
  const Kernel& kernel = *choice.kernel;
  const double slots = slots_of(kernel);
  const double step = step_time(kernel);
  // Where several thread blocks share a multiprocessor, each one's step takes that much longer.
  const double own_step = step * slots / chip_.multiprocessors();
  return {static_cast<float>(kernel.spec.columns), static_cast<float>(slots),
          static_cast<float>(tile_time(kernel) / step),
          static_cast<float>(constant(kCombineLaunch) / 2 / own_step),
          static_cast<float>(constant(kPartialMegabyte) * 1e-6 * partial_bytes(choice) / own_step)};
}

std::string CostModel::describe_terms(const Choice& choice) const {
  const double time = microseconds(choice);
  CostModel raised = *this;
  std::vector<std::string> terms;
  for (raised.raised_ = 0; raised.raised_ < kConstants; ++raised.raised_) {
    const double count = (raised.microseconds(choice) - time) / kRaise;
    if (count == 0) continue;
    const int place = raised.raised_ - kFirstKernelTime;
    terms.push_back(
        concat("\"", place < 0 ? kTimeNames[raised.raised_] : tuning::kKernelTimes[place / 2].name,
               place < 0        ? ""
               : place % 2 == 0 ? ".step"
                                : ".tile",
               "\": ", count));
  }
  return concat("{", join(terms, ", "), "}");
}

}  // namespace oneflash::plan
