// What the host and the decode kernels agree on.
//
// With few queries, attention is a matter of reading the KV cache once at full speed.
//  - GQA packing: the query heads of a key head, for all new tokens, are the 16 rows of one tile.
//  - Split-KV: the keys of the whole batch are cut into equal "splits". Each split has one thread
//    block for each key head, so that neighbouring bytes are read at about the same time.
//  - A combine kernel merges the partial results of the sequences that span several splits.
#pragma once

#include <type_traits>

#include "core/divisor.h"
#include "core/sequence.h"
#include "kernels/common/params.h"

namespace oneflash::decode {

inline constexpr int kRows = 16;     // row = token * group + head in the group
inline constexpr int kBandRows = 4;  // that go together without tensor cores
inline constexpr int kWarps = 4;
inline constexpr int kCharge = 2;         // for starting on a sequence, in blocks of keys
inline constexpr int kPartsInFlight = 5;  // for each lane that combines

// What there is to do for one sequence.
struct Work {
  Sequence sequence;
  Range keys;      // those that any query sees
  Range blocks;    // never empty
  int32_t groups;  // of rows, each as many as a split has
};

// Rows of one sequence that several splits have worked on.
struct alignas(16) Combine {
  int32_t sequence;
  int32_t row;  // the first, for the split's first block
  int32_t first_split;
  int32_t splits;  // 0 for nothing to do

  constexpr bool operator==(const Combine&) const = default;
};

struct Params {
  Problem problem;
  Divisor group;      // the problem's
  Divisor row_tiles;  // a split has this many blocks for each key head
  Divisor split_blocks;
  Divisor splits;
  bool split_kv;       // if not, a split takes whole sequences
  bool appends;        // the kernel writes the new keys and rotates the queries itself
  bool copies_inputs;  // the queries and those new keys are operands as they stand

  // A split leaves at most two partial results: of a sequence that it continues (slot 0), and of
  // one that it starts (slot 1). Each row is its sums, then its running max and its softmax sum.
  float* partials;
  Combine* combines;  // one for each sequence or for each split
  int32_t combine_count;
  bool combines_by_sequence;
  Divisor combine_rows;      // the most that a block has
  Divisor combine_strips;    // of a row's columns, each for one warp
  int32_t strip_lanes_log2;  // of the lanes that cover a strip; the others take other parts
  bool fills_unused_rows;    // the combine does, for ragged queries
  common::UnusedRows unused_rows;

  OF_PORTABLE constexpr int32_t split_rows() const { return row_tiles.value() * kRows; }
  OF_PORTABLE constexpr int32_t partial_floats() const { return problem.value_dim + 4; }

  // There are no more splits than fit the GPU at once, so this is small.
  OF_PORTABLE constexpr int32_t partial_offset(int32_t split, int slot, int32_t member,
                                               int row) const {
    return (((split * 2 + slot) * split_blocks.value() + member) * kRows + row) * partial_floats();
  }
};

// A plain kernel counts in 32 bits and reads its operands as they stand, and its combine guesses.
OF_PORTABLE constexpr bool is_plain(const KernelSpec& spec) {
  return !spec.has(Feature::kAnyLayout);
}

// Calls `run(params)`, in such a way that the compiler drops the code for the features that the
// kernel lacks. Memory stands idle while a kernel starts and finishes, and each instruction there
// takes about 4 ns.
template <KernelSpec kSpec, typename Run>
OF_PORTABLE void with_known_facts(const Params& params, Run run) {
  if constexpr (!is_plain(kSpec)) {
    run(params);
  } else {
    Params known = params;
    Problem& problem = known.problem;
    const auto absent_without = [](Feature feature, auto&... arrays) {
      if (!kSpec.has(feature)) ((arrays.dtype = DType::kAbsent), ...);
    };
    absent_without(Feature::kVarlenQ, problem.queries.offsets, problem.queries.used);
    absent_without(Feature::kPackedK, problem.keys.offsets);
    absent_without(Feature::kBatchIndex, problem.cache.batch_index);
    absent_without(Feature::kLeftpad, problem.cache.leftpad);
    absent_without(Feature::kPackedAppend, problem.append.layout.offsets,
                   problem.append.layout.used);
    absent_without(Feature::kAlibi, problem.alibi_slopes);
    absent_without(Feature::kDescales, problem.q_descale, problem.k_descale, problem.v_descale);
    if (!kSpec.has(Feature::kRotary)) problem.append.rotary_dim = 0;
    if (!kSpec.has(Feature::kChunk)) problem.window.chunk = 0;
    if (!kSpec.has(Feature::kSoftcap)) problem.softcap = 0.0F;
    problem.out.dtype = kSpec.dtype;
    problem.out.column_stride = 1;
    known.copies_inputs = true;
    run(known);
  }
}

// The keys or values of a warp's step. The 16-byte pieces of each row are permuted, to spread a
// column over the banks. Padding would too, but copies that straddle lines of shared memory cost 3%
// of the memory's speed. Unlike tile::SwizzledTile, it wastes nothing on narrow rows.
template <int kRowCount, int kRowBytes>
struct alignas(128) StepTile {
  static constexpr int kSpan = min_of(kRowBytes, 128);

  unsigned char bytes[kRowCount * kRowBytes];

  OF_PORTABLE static constexpr uint32_t offset(uint32_t row, uint32_t byte) {
    return row * kRowBytes + (byte ^ row / (128 / kSpan) % (kSpan / 16) * 16);
  }

  // From the address of one of the first 32 bytes of a row, so many times 16 rows and 32 bytes on.
  OF_PORTABLE static constexpr uint32_t moved(uint32_t address, int down, int across) {
    return (address ^ 32 * across % 128) + 32 * across / 128 * 128 + 16 * down * kRowBytes;
  }
};

// The keys that a thread block takes in one step.
OF_PORTABLE constexpr int block_keys(const KernelSpec& spec) {
  return kWarps * spec.columns / (spec.slice != 0 ? spec.value_dim / spec.slice : 1);
}

// The spec's `columns` are the keys of a warp's step. With `slice`, the warps share each step's
// keys and take that many columns of V each, with a like part of K; otherwise each has keys of its
// own. With qv (MLA), the scores also have a term in V.
template <KernelSpec kSpec>
struct Layout : DefaultLayout {
  static constexpr int kThreads = 32 * kWarps;
  // No more than two blocks may fit a multiprocessor. With room for a third, blocks that start
  // early would be spread unevenly. Chips that take one stage start none early.
  static constexpr int kLeastSharedBytes = kSpec.stages > 1 ? 76 * 1024 : 0;

  static constexpr int kSlices = kSpec.slice != 0 ? kSpec.value_dim / kSpec.slice : 1;
  static constexpr int kStreams = kWarps / kSlices;  // of keys
  static constexpr int kBlockKeys = block_keys(kSpec);
  static constexpr int kKeyColumns = kSpec.head_dim / kSlices;
  static constexpr int kValueColumns = kSpec.value_dim / kSlices;
  static constexpr int kQueryColumns =
      kSpec.head_dim + (kSpec.has(Feature::kQv) ? kSpec.value_dim : 0);
  static constexpr int kElementBytes = bytes_of(kSpec.dtype);

  // For tensor cores an 8-bit cache is widened to float16, and the queries are scaled into that.
  static constexpr bool kScalesQueries = !kSpec.fma && kSpec.dtype == DType::kE4M3;
  static constexpr DType kProductType = kSpec.fma        ? DType::kF32
                                        : kScalesQueries ? DType::kF16
                                                         : kSpec.dtype;
  using Query = std::conditional_t<kSpec.fma, float, uint16_t>;

  using Position = std::conditional_t<!is_plain(kSpec), int64_t, int32_t>;  // see split_kv.cuh

  // Two steps of the slices' partial scores.
  static constexpr int kExchangeFloats = kSlices > 1 ? kThreads* kSpec.columns : 4;

  template <int kColumns>
  using Tile = StepTile<kSpec.columns, kColumns * kElementBytes>;
  struct Stage {
    Tile<kKeyColumns> keys;
    Tile<kValueColumns> values;
  };

  struct alignas(16) Result {
    float sums[kRows][kSpec.value_dim + 8];
    float running_maxes[kRows];
    float row_sums[kRows];
  };

  struct Shared {
    union {
      Stage stages[kWarps][kSpec.stages];
      Result results[kStreams];
      unsigned char padding[max_of(kLeastSharedBytes - 2 * kRows * kQueryColumns, 1)];
    };
    alignas(16) Query queries[kRows][kQueryColumns + 8];
    alignas(16) float exchange[kExchangeFloats];
    float query_scales[kRows];
    alignas(16) Position warp_costs[kWarps];
    Position start_position;
    int32_t start_sequence;
    Work start_work;
  };
};

template <KernelSpec>
struct CombineLayout : DefaultLayout {
  static constexpr int kThreads = 32 * kWarps;
};

}  // namespace oneflash::decode
