// The cost model: how many microseconds a choice would take. docs/architecture.md describes it, and
// plan/tuning.h has its constants.
#pragma once

#include <string>

#include "core/visibility.h"
#include "kernels/common/params.h"
#include "plan/chip.h"
#include "plan/choice.h"

namespace oneflash::plan {

// Lengths on the device are unknown here, so a packed batch counts as sequences of the mean length.
Band typical_sequence(const Problem& problem);

// As when a few queries continue a cache, and unlike self-attention.
inline bool has_mostly_keys(const Band& sequence) { return sequence.keys / 2 > sequence.queries; }

// Whether neighbouring heads have parts of one line of L2. It should then not be the first to
// leave.
bool shares_lines(const Problem& problem);

// For Schedule::section_rows.
int32_t rows_that_fit_l2(const Chip& chip, const Problem& problem);

// A kernel's work: tiles of rows, each of which takes steps through blocks of columns.
struct Tiles {
  double count;
  double mean_steps;
  double most_steps;
  bool even;                  // they finish in whole rounds; otherwise the short ones fill the gaps
  double section = 1;         // the share of them in one; see core/schedule.h
  bool longest_first = true;  // in the whole batch, and not only within each section
};

// How a tiled kernel cuts rows: see Schedule.
struct TileShape {
  int32_t tokens;
  int32_t row_step;

  static TileShape of(const Kernel& kernel, int32_t packed_heads = 1);
};

class CostModel {
 public:
  CostModel(const Chip& chip, const Problem& problem);

  const Chip& chip() const { return chip_; }
  const Problem& problem() const { return problem_; }
  const Band& sequence() const { return sequence_; }

  double microseconds(const Choice& choice) const;

  // `heads` are packed in a forward, and are the splits of a GQA group where rows are keys.
  Tiles tiles_of(const Kernel& kernel, int32_t heads = 1) const;
  // How many of its thread blocks run at once.
  int32_t slots_of(const Kernel& kernel) const;
  // For the choice of splits on the device.
  common::SplitCosts split_costs(const Choice& choice) const;

  // A JSON object that says how often each constant counts in the choice's time.
  std::string describe_terms(const Choice& choice) const;

 private:
  double constant(int index) const;
  double step_time(const Kernel& kernel) const;
  double tile_time(const Kernel& kernel) const;
  Tiles of_uneven_lengths(Tiles tiles, const KernelSpec& spec, double filled) const;
  double work(const Kernel& kernel, const Tiles& tiles) const;
  double makespan(const Kernel& kernel, const Tiles& tiles, double extra_per_tile = 0) const;
  double memory_time(double bytes, int rate) const;
  double query_bytes(int32_t columns, int32_t element_bytes) const;
  double key_bytes() const;
  double delta_bytes() const;
  double missed_bytes(const Kernel& kernel, int32_t gqa_splits) const;
  double partial_bytes(const Choice& choice) const;

  double decode(const Choice& choice) const;
  double forward(const Choice& choice) const;
  double backward(const Choice& choice) const;
  double hopper_backward(const Choice& choice) const;

  const Chip& chip_;
  const Problem& problem_;
  Band sequence_;
  int raised_ = -1;  // a constant that counts as slightly higher, for `describe_terms`
};

// For decode: the rows of a key head in a typical sequence, and how many tiles of them a split has.
int64_t decode_rows(const Problem& problem);
int32_t decode_row_tiles(const Problem& problem);

}  // namespace oneflash::plan
