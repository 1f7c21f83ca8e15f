// What the host and the Hopper kernels agree on: arguments, threads and shared memory.
//
// All three kernels have one shape. For a tile of rows, one or two operands stay resident while two
// others stream past in blocks of columns:
//
//   kernel    rows      resident   streamed
//   forward   queries   Q          K, V
//   dq        queries   Q, dO      K, V
//   dk, dv    keys      K, V       Q, dO
//
// The "first" of each pair is head_dim wide, and the "second" value_dim.
#pragma once

#include <type_traits>

#include "core/dropout.h"
#include "core/schedule.h"
#include "core/tensor_map.h"
#include "kernels/common/params.h"
#include "kernels/tile/ring.h"
#include "kernels/tile/swizzle.h"

namespace oneflash::sm90 {

inline constexpr int kGroupThreads = 128;  // a warpgroup
inline constexpr int kGroupRows = 64;

// The float32 sums of the fused backward. Each block of queries has, for each head, two pieces of
// 64 x 64: one for each warpgroup, in the order of its registers. A piece is half of the block's
// rows if heads are 64 wide, and otherwise half of its columns.
struct DqSums {
  static constexpr int kPieceFloats = 64 * 64;
  static constexpr int kBlockFloats = 2 * kPieceFloats;

  float* data;
  Schedule blocks;     // its counter hands them out for clearing
  uint32_t* progress;  // see DqProgress

  OF_PORTABLE static constexpr int64_t offset(const Problem& problem, int64_t block, int32_t head) {
    return (block * problem.heads + head) * kBlockFloats;
  }

  // Where values 4n to 4n + 3 of a thread lie, counted from its block and head.
  OF_PORTABLE static constexpr int place(int thread, int n) {
    return (thread / 32 * 8 + n) * 128 + thread % 32 * 4;
  }
};

struct Params {
  MappedTensor resident[2];
  MappedTensor streamed[2];
  MappedTensor out;         // with `makes_delta`
  MappedTensor results[2];  // where they are staged: out, dq or dk; and dv
  MappedTensor bias;        // where it is streamed
  Problem problem;
  Schedule schedule;
  int32_t page_box_rows;    // paged keys: the rows of one copy, which divide a page and a block
  int32_t group_parts = 1;  // key head h reads head h / group_parts of k and v
  uint32_t early_items;     // these need nothing of the kernel before it, a preliminary one
  bool measures_delta;      // the dq kernel sums P * dP into delta
  bool makes_delta;         // or, if it can, sums dO * O as each tile starts
  bool runs_beside;         // it needs nothing of the kernel before it, which is one of these too
  bool dbias_is_shared;     // several scores add into each element of dbias
  DqSums dq;
};

// For that, a tile's rows of out come through the first ring, ahead of its blocks of keys.
OF_PORTABLE constexpr bool can_make_delta(const KernelSpec& spec) {
  return spec.dq && !spec.has(Feature::kCenterKeys) && spec.rows == spec.columns &&
         spec.head_dim == spec.value_dim;
}

// Workspace that goes by blocks of rows gives each sequence whole blocks of its own.
OF_PORTABLE constexpr int64_t first_block(const RowLayout& layout, const SequenceSpan& span,
                                          int32_t sequence, int block_rows) {
  return layout.packed() ? int64_t{span.start / block_rows} + sequence
                         : int64_t{ceil_div(layout.rows, block_rows)} * sequence;
}

constexpr int64_t blocks_of_batch(const RowLayout& layout, int32_t batch, int block_rows) {
  return first_block(layout, {.start = layout.rows}, batch, block_rows);
}

template <KernelSpec>
struct AddHeadsLayout : DefaultLayout {};

struct AddHeadsParams {
  Tensor source;
  Tensor destination;
  common::Extents extents;  // the destination's
  int32_t parts;
};

struct WidenParams {
  static constexpr int kPieceRows = 24;

  common::Portion portion;
  Tensor narrow;
  Tensor wide;
  common::Extents extents;
};

struct TransposeParams {
  common::Portion portion;
  Problem problem;
  Schedule schedule;
  Tensor transposed;  // (block, column, head, key)
};

// The tensor that a kernel's result goes to.
OF_PORTABLE constexpr const Tensor& result_tensor(const Problem& problem, bool dq, bool by_keys,
                                                  int which) {
  if (by_keys) return which == 0 ? problem.grad.dk : problem.grad.dv;
  return dq ? problem.grad.dq : problem.out;
}

// A tile, as the planner announces it.
struct alignas(16) Tile {
  WorkItem item;
  Range seen;  // the columns that any of its rows see
  bool exists;
  // Worked out here to spare the consumers. Pointers are to the sequence's first row.
  float* lse;
  float* delta;
  float* dq_sums;
  uint16_t* results[2];
  float sink;
  float scale;  // with FP8: that of the scores, descales included
  float value_descale;
  int32_t value_block;    // the sequence's first, in the transposed V
  int32_t resident_head;  // where rows are keys
};

// A block, as the loader announces it.
struct alignas(16) Block {
  static constexpr uint32_t kLast = 1;     // of its tile
  static constexpr uint32_t kHuge = 2;     // some column's lse is
  static constexpr uint32_t kSpoiled = 4;  // it needs a page that does not exist

  int32_t column;
  int32_t head;  // the query head
  int32_t mask_state;
  uint32_t flags;
  DropoutStream dropout;

  OF_PORTABLE constexpr bool is_last() const { return (flags & kLast) != 0; }
};

template <KernelSpec kSpec>
struct Layout : DefaultLayout {
  static constexpr int kGroups = kSpec.rows / kGroupRows;  // consumers; one more produces
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr bool kForward = !kSpec.dq && !kSpec.rows_are_keys();
  static constexpr int kProducerRegisters = kGroups == 3 ? 32 : 504 - 2 * kSpec.registers;
  static constexpr int kConsumerRegisters = kGroups == 3 ? 160 : kSpec.registers;
  static_assert(kGroups == 2 || kGroups == 3);

  static constexpr int kResidents = kSpec.dq || kSpec.dk ? 2 : 1;
  static constexpr int kSecondStages =
      kSpec.second_stages != 0 ? kSpec.second_stages : kSpec.stages;
  // With a spare buffer, results leave by TMA through that of their tile's resident operands.
  static constexpr bool kStagesResults = kSpec.resident_stages > 1;
  // The planner can be `stages` + 2 tiles ahead of the consumers, and the mover some way behind.
  static constexpr int kTiles = kSpec.stages + 2 + kSpec.resident_stages <= 8 ? 8 : 16;

  // With FP8, V comes either widened to float16, or transposed; see fp8.cuh.
  static constexpr bool kNarrow = kSpec.dtype == DType::kE4M3;
  static constexpr bool kNarrowSum = kSpec.carry_blocks != 0;
  static constexpr DType kSumType = kNarrow && !kNarrowSum ? DType::kF16 : kSpec.dtype;
  static constexpr DType kResultType = kNarrow ? DType::kBF16 : kSpec.dtype;
  static constexpr int kElementBytes = bytes_of(kSpec.dtype);
  using ResidentFirst = tile::SwizzledTile<kGroupRows, kSpec.head_dim * kElementBytes>;
  using ResidentSecond = tile::SwizzledTile<kGroupRows, kSpec.value_dim * 2>;
  using StreamedFirst = tile::SwizzledTile<kSpec.columns, kSpec.head_dim * kElementBytes>;
  using StreamedSecond =
      std::conditional_t<kNarrowSum, tile::SwizzledTile<kSpec.value_dim, tile::kPanelWidth>,
                         tile::SwizzledTile<kSpec.columns, kSpec.value_dim * 2>>;

  // Result 0 is out, dq or dk, and result 1 is dv.
  static constexpr bool has_result(int which) {
    return which == 0 ? kForward || kResidents == 2 : kSpec.dv;
  }
  template <int kWhich>
  using Result = tile::SwizzledTile<kGroupRows, 2 * (kWhich == 0 && !kForward ? kSpec.head_dim
                                                                              : kSpec.value_dim)>;
  static constexpr int result_offset(int which) {
    return which * (kResidents - 1) * ResidentFirst::kBytes;
  }

  // One warpgroup's rows of the resident operands, the first before the second.
  static constexpr int kResidentBytes =
      ResidentFirst::kBytes + (kResidents - 1) * ResidentSecond::kBytes;
  struct alignas(1024) Resident {
    unsigned char bytes[max_of(kResidentBytes, kStagesResults ? Result<0>::kBytes : 0)];
  };

  // Each query's lse and delta, where queries stream.
  struct alignas(16) Terms {
    static constexpr int kCount = kSpec.rows_are_keys() ? kSpec.columns : 2;
    float references[kCount];
    float deltas[kCount];
  };

  // The fused backward's dS, keys by queries, for the latest two blocks.
  struct DsBuffers {
    tile::SwizzledTile<kSpec.rows, kSpec.columns * 2> ds[2];
    float staged[DqSums::kBlockFloats];
  };
  // A block's bias, queries by keys. It travels with `first`.
  using BiasTile =
      std::conditional_t<kSpec.rows_are_keys(), tile::SwizzledTile<kSpec.columns, kSpec.rows * 2>,
                         tile::SwizzledTile<kSpec.rows, kSpec.columns * 2>>;
  struct BiasBuffers {
    BiasTile bias[kSpec.stages];
  };
  struct CarryBuffers {
    alignas(16) uint16_t carried[kSpec.rows * kSpec.value_dim];
  };
  struct NoBuffers {};
  using Extras = std::conditional_t<
      kSpec.adds_dq, DsBuffers,
      std::conditional_t<kSpec.streams_bias, BiasBuffers,
                         std::conditional_t<kNarrowSum, CarryBuffers, NoBuffers>>>;

  // Barrier                       arrives                    waits
  // tile_announced                planner                    loader and mover
  // tile_wanted                   loader, near a tile's end  planner
  // resident_ring[group].filled   mover and its copies       that warpgroup
  // resident_ring[group].drained  each of its warps          mover
  // first, second_ring.filled     loader and its copies      consumers
  // first, second_ring.drained    each consumer warp         loader
  // and in the fused backward:
  // tile_added                    each consumer warp         mover
  // tiles_ended                   mover                      sweeper
  // sweeper_ended                 sweeper                    consumers
  struct Shared : Extras {
    Resident resident[kSpec.resident_stages][kGroups];
    StreamedFirst first[kSpec.stages];
    StreamedSecond second[kSecondStages];
    Terms terms[kSpec.stages];  // these two travel with `first`
    Block blocks[kSpec.stages];
    Tile tiles[kTiles];
    tile::RingBarriers<kSpec.resident_stages> resident_ring[kGroups];
    tile::RingBarriers<kSpec.stages> first_ring;
    tile::RingBarriers<kSecondStages> second_ring;
    uint64_t tile_announced[kTiles];
    uint64_t tile_wanted;
    uint64_t tile_added[2];
    uint64_t tiles_ended;
    uint64_t sweeper_ended;
    uint32_t first_unswept;
  };
  static_assert(sizeof(Shared) <= 227 * 1024);
};

}  // namespace oneflash::sm90
