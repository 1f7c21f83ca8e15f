// The arguments of the small kernels that every GPU back end shares.
#pragma once

#include "core/dense_order.h"
#include "kernels/common/scatter.h"
#include "kernels/spec.h"

namespace oneflash::common {

template <KernelSpec>
struct PlainLayout : DefaultLayout {};

template <KernelSpec>
struct ReducingLayout : DefaultLayout {
  struct Shared {
    float partial[kThreads / 32];
  };
};

// See choose_splits.cuh.
struct alignas(16) SequenceLoad {
  int32_t queries;
  float items;  // unsplit
  float mean;   // blocks of keys in each
  float longest;
};
struct alignas(16) SplitTotals {
  float time;
  float long_items;
  float long_time;
  float partials;
};
// The cost model's, with times in steps.
struct SplitCosts {
  float block_keys;
  float slots;    // how many items run at once
  float tile;     // starting and finishing an item
  float combine;  // if anything is split
  float partial;  // and for each partial result
};

inline constexpr int32_t kMostSequencesToSplit = 1024;

template <KernelSpec>
struct PrepareLayout : DefaultLayout {
  static constexpr int kClasses = 128;  // of sequences, by length: four to each power of two
  struct Shared {
    uint32_t next_slot[kClasses];
    uint32_t overflowed;
  };
};

template <KernelSpec>
struct PrepareSplitsLayout : DefaultLayout {
  static constexpr int kWarps = kThreads / 32;
  struct Shared {
    SequenceLoad loads[kMostSequencesToSplit];
    SplitTotals totals[kWarps][32];
    uint32_t discarded;        // takes the prefetch
    Sequence own[kWarps];      // whose tiles each warp lists
    bool leaves_rows[kWarps];  // that no tile will write, among the sequences that the warp weighed
  };

  OF_PORTABLE static constexpr int32_t listing_blocks(int32_t batch) {
    return ceil_div(batch, kWarps);
  }
};

// An array that a pass writes, and what its rows hold where they belong to no sequence.
struct RowOutput {
  Tensor tensor;
  int32_t columns;
  float filler;
};

// The arrays of one side whose rows are filled where no tile writes them.
struct UnusedRows {
  RowOutput outputs[2];
  int32_t heads;
  bool of_keys;

  OF_PORTABLE static constexpr UnusedRows of_forward(const Problem& problem) {
    return {{{problem.out, problem.value_dim, 0.0F}, {problem.lse, 1, problem.empty_lse}},
            problem.heads,
            false};
  }
};

// A piece of the workspace that a kernel clears in passing, for those after it.
struct Zeros {
  static constexpr int64_t kPieceBytes = 16;

  void* data;
  int64_t pieces;
};

// See prefetch_keys.cuh.
struct KeyPrefetch {
  int32_t blocks;
  int32_t keys;  // of each sequence
  Divisor heads;
};

struct PrepareParams {
  static constexpr int kMostSides = 3;  // dq, dk and dv

  struct Side {
    Schedule schedule;
    UnusedRows unused;
  };

  Problem problem;
  Side sides[kMostSides];  // the thread blocks take them in turn
  int32_t side_count;      // 0 where the host knows the lengths
  Zeros counters;
  SplitCosts costs;
  bool has_plain_lengths;  // see plain_lengths.h
  KeyPrefetch prefetch;
};
static_assert(sizeof(PrepareParams) <= kMaxParamsBytes);

struct CombineParams {
  static constexpr int32_t kStripColumns = 64;  // that a quad takes
  static constexpr int32_t kPartsInFlight = 4;  // that it reads at once
  static constexpr int32_t kMostWays = 8;

  Problem problem;
  Schedule schedule;
  DenseOrder dense_order;
  int32_t tile_rows;  // of the kernel that split them
  int32_t tile_columns;
  Divisor strips;  // of a row
};

template <KernelSpec>
struct CombineLayout : DefaultLayout {
  static constexpr int kBlocksPerMultiprocessor = 2;
};

struct Extents {
  int32_t entries;
  int32_t rows;
  int32_t heads;
  int32_t columns;

  OF_PORTABLE constexpr int64_t vectors() const { return int64_t{entries} * rows * heads; }
};

// Columns of the destination past `source_columns` become zero.
struct CopyParams {
  static constexpr int kConvertingLanes = 8;  // to a vector

  Tensor source;
  Tensor destination;
  Extents extents;
  int32_t source_columns;
};

template <KernelSpec>
struct SortListsLayout : DefaultLayout {
  struct Shared {
    uint32_t next[kThreads];  // each bucket's count, and then its next place
  };
};

struct SortListsParams {
  Tensor lists;
  Tensor sorted;
  Extents extents;
  int32_t shift;  // from a key to its bucket
};

struct RoundSumsParams {
  Scatter scatter;
  Tensor destination;
  Extents extents;
  bool interleaved;  // each 16 columns of the sums are in the order 0 8 1 9 2 10 ...
};

// What a preliminary kernel does; see plan/preliminary.h. Heads are counted through
// the whole batch, and each is cut into pieces.
struct Portion {
  static constexpr int kThreads = 1024;  // one block has a multiprocessor to itself

  int64_t heads;
  int32_t pieces;
  int64_t other_pieces;  // of work that is not by heads
  Zeros zeros[2];        // which it clears too
};

template <KernelSpec>
struct PortionLayout : DefaultLayout {
  static constexpr int kThreads = Portion::kThreads;
};

// See mean_key.cuh.
struct MeanKeyParams {
  static constexpr int kKeysOfLane = 4;  // at a time

  int32_t groups;
  Divisor parts;  // of a head
  Divisor heads;
  int32_t log2_across;  // a group's lanes that share a key
  int32_t log2_ways;    // and that share columns
  bool vectorised;      // k is read in aligned pieces of 16 bytes
};

struct DeltaParams {
  static constexpr int kPieceRows = 32;

  Portion portion;
  Problem problem;
  MeanKeyParams mean_keys;
  Extents extents;
  bool vectorised;  // both inputs are 16-bit and read in aligned pieces of 16 bytes
};

struct AppendParams {
  Problem problem;
  Tensor rotated_q;  // absent without rotary
};

// Turns a boolean mask into tiles. Rows and columns of `extents` count tiles.
struct MaskTilesParams {
  Tensor mask;
  Extents extents;
  int32_t queries;
  int32_t keys;
  int32_t* tiles;
  uint32_t* bits;
};

struct MaskQuartersParams {
  const uint32_t* bits;
  int32_t count;
  uint8_t* quarters;
};

struct PaddingTilesParams {
  Tensor bias;
  Extents extents;  // of the tiles
  int32_t keys;
  bool sees_all;  // no window can hide the other keys from a query
  int32_t* tiles;
};

}  // namespace oneflash::common
