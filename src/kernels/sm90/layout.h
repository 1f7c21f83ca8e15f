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
// Of each pair, "qk" is the operand of S = Q K^T, and head_dim wide; "vdo" is V or dO, and
// value_dim wide.
#pragma once

#include <type_traits>

#include "core/dense_order.h"
#include "core/dropout.h"
#include "core/tensor_map.h"
#include "kernels/common/params.h"
#include "kernels/tile/pipeline.h"
#include "kernels/tile/swizzle.h"

namespace oneflash::sm90 {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = GqaPacking::kUnitRows;
inline constexpr int kQk = 0;
inline constexpr int kVdo = 1;

// The float32 sums of the fused backward. Each block of queries has, for each head, two pieces of
// 64 x 64: one for each warpgroup, in the order of its registers. A piece is half of the block's
// rows if heads are 64 wide, and otherwise half of its columns. After them come the sums of the
// rows of dS, for the mean key.
struct DqSums {
  static constexpr int kPieceFloats = 64 * 64;
  static constexpr int kDsSumsAt = 2 * kPieceFloats;
  static constexpr int kBlockFloats = kDsSumsAt + 128;

  float* data;
  Schedule blocks;  // its counter hands them out for clearing
  DenseOrder dense_order;
  uint32_t* progress;  // see DqProgress

  OF_PORTABLE static constexpr int64_t offset(const Problem& problem, int64_t block, int32_t head) {
    return (block * problem.heads + head) * kBlockFloats;
  }

  // Where values 4n to 4n + 3 of a thread lie, counted from its block and head.
  OF_PORTABLE static constexpr int place(int thread, int n) {
    return (thread / 32 * 8 + n) * 128 + thread % 32 * 4;
  }
};

// Places in Params::maps. Those of a pair are followed by that of its other member.
inline constexpr int kResidentMap = 0;
inline constexpr int kStreamedMap = 2;
inline constexpr int kResultMap = 4;  // where results are staged: out, dq or dk; and dv
inline constexpr int kOutMap = 6;     // with `makes_delta`
inline constexpr int kBiasMap = 7;    // where it is streamed
inline constexpr int kMaps = 8;

struct Params {
  TensorMap maps[kMaps];
  MapAddressing addressing[kMaps];
  Problem problem;
  Schedule schedule;
  DenseOrder dense_order;
  int32_t page_box_rows;  // paged keys: the rows of one copy, which divide a page and a block
  Divisor page_rows;
  int32_t gqa_splits = 1;  // see plan/gqa_split.h: key head h reads head h / gqa_splits of k and v
  int32_t log2_query_splits;  // likewise, in the fused backward
  bool measures_delta;        // the dq kernel sums P * dP into delta
  bool makes_delta;           // or, if it can, sums dO * O as each tile starts
  bool runs_beside;           // it needs nothing of the kernel before it, which is one of these too
  bool hints_to_l2;      // the resident operands are asked for early, and are the first to leave it
  bool dbias_is_shared;  // several scores add into each element of dbias
  // The tiles of a sequence with no more queries run together, so its keys leave L2 first.
  int32_t most_queries_in_step;
  DqSums dq;

  OF_PORTABLE constexpr MappedTensor mapped(int place) const {
    return {maps[place], addressing[place]};
  }
};
static_assert(sizeof(Params) <= kMaxParamsBytes);

// For that, a tile's rows of out come through the qk pipeline, ahead of its blocks of keys.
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
struct GqaReduceLayout : DefaultLayout {};

// Even thread blocks add up dk, and odd ones dv.
struct GqaReduceParams {
  struct Gradient {
    Tensor source;
    Tensor destination;
    common::Extents extents;  // the destination's
  };

  Gradient gradients[2];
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
  KeySplit split;
  WorkItem item;
  Range seen;  // the columns that any of its rows see
  bool exists;
  // Worked out here to spare the consumers. Pointers are to the sequence's first row.
  float* lse;
  float* delta;
  float* dq_sums;
  uint16_t* results[2];
  float scale;  // with FP8: that of the scores, descales included
  float value_descale;
  int32_t value_block;    // the sequence's first, in the transposed V
  int32_t resident_head;  // where rows are keys
};

// A block, as the loader announces it.
struct alignas(16) Block {
  static constexpr uint32_t kLast = 1;      // of its tile
  static constexpr uint32_t kHuge = 2;      // some column's lse is
  static constexpr uint32_t kSpoiled = 4;   // it needs a page that does not exist
  static constexpr uint32_t kZeroBias = 8;  // a per-key bias adds nothing to it
  static constexpr uint32_t kMeanKey = 16;  // its tile has one
  static constexpr int kKeyBiasShift = 5;   // above the flags: its place in Shared::key_bias

  int32_t column;
  int32_t head;  // the query head
  int32_t mask_state;
  uint32_t flags;
  DropoutStream dropout;

  OF_PORTABLE constexpr bool is_last() const { return (flags & kLast) != 0; }
};

template <KernelSpec kSpec>
struct Layout : DefaultLayout {
  static constexpr int kWarpgroups = kSpec.rows / kWarpgroupRows;  // consumers; one more produces
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr int kClusterBlocks = kSpec.paired ? 2 : 1;
  static constexpr bool kForward = !kSpec.dq && !kSpec.rows_are_keys();
  static constexpr int kProducerRegisters = kWarpgroups == 3 ? 32 : 504 - 2 * kSpec.registers;
  static constexpr int kConsumerRegisters = kWarpgroups == 3 ? 160 : kSpec.registers;
  static_assert(kWarpgroups == 2 || kWarpgroups == 3);

  static constexpr bool kGathers = kSpec.has(Feature::kOddPages);  // see gatherer.cuh
  static constexpr int kResidents = (kSpec.dq || kSpec.dk) && !kSpec.paired ? 2 : 1;
  static constexpr int kVdoStages = kSpec.vdo_stages != 0 ? kSpec.vdo_stages : kSpec.stages;
  // With a spare buffer, results leave by TMA through that of their tile's resident operands.
  static constexpr bool kStagesResults = kSpec.resident_stages > 1;
  // The planner can be `stages` + 2 tiles ahead of the consumers, and the mover some way behind.
  static constexpr int kTiles = kSpec.stages + 2 + kSpec.resident_stages <= 8 ? 8 : 16;

  // With FP8, V comes either widened to float16, or transposed; see fp8.cuh.
  static constexpr bool kFp8 = kSpec.dtype == DType::kE4M3;
  static constexpr bool kFp8Pv = kSpec.promotion_blocks != 0;
  static constexpr DType kSumType = kFp8 && !kFp8Pv ? DType::kF16 : kSpec.dtype;
  static constexpr DType kResultType = kFp8 ? DType::kBF16 : kSpec.dtype;
  static constexpr int kElementBytes = bytes_of(kSpec.dtype);
  using ResidentQk = tile::SwizzledTile<kWarpgroupRows, kSpec.head_dim * kElementBytes>;
  using ResidentVdo = tile::SwizzledTile<kWarpgroupRows, kSpec.value_dim * 2>;
  using StreamedQk = tile::SwizzledTile<kSpec.columns, kSpec.head_dim * kElementBytes>;
  using StreamedVdo =
      std::conditional_t<kFp8Pv, tile::SwizzledTile<kSpec.value_dim, tile::kPanelWidth>,
                         tile::SwizzledTile<kSpec.columns, kSpec.value_dim * 2>>;

  // Result 0 is out, dq or dk, and result 1 is dv.
  static constexpr bool has_result(int which) {
    return which == 0 ? kForward || kResidents == 2 : kSpec.dv;
  }
  template <int kWhich>
  using Result =
      tile::SwizzledTile<kWarpgroupRows,
                         2 * (kWhich == 0 && !kForward ? kSpec.head_dim : kSpec.value_dim)>;
  static constexpr int result_offset(int which) {
    return which * (kResidents - 1) * ResidentQk::kBytes;
  }

  // One warpgroup's rows of the resident operands, qk before vdo.
  static constexpr int kResidentBytes = ResidentQk::kBytes + (kResidents - 1) * ResidentVdo::kBytes;
  struct alignas(1024) Resident {
    unsigned char bytes[max_of(kResidentBytes, kStagesResults ? Result<0>::kBytes : 0)];
  };

  // Each query's lse and delta, where queries stream.
  struct alignas(16) Stats {
    static constexpr int kCount = kSpec.rows_are_keys() ? kSpec.columns : 2;
    float lses[kCount];
    float deltas[kCount];
  };

  // The fused backward's dS, keys by queries, for the latest two blocks.
  struct DsBuffers {
    tile::SwizzledTile<kSpec.rows, kSpec.columns * 2> ds[2];
    float staged[2 * DqSums::kPieceFloats];
  };
  // A block's bias, queries by keys. It travels with `qk`.
  using BiasTile =
      std::conditional_t<kSpec.rows_are_keys(), tile::SwizzledTile<kSpec.columns, kSpec.rows * 2>,
                         tile::SwizzledTile<kSpec.rows, kSpec.columns * 2>>;
  struct BiasBuffers {
    BiasTile bias[kSpec.stages];
  };
  struct PromotionBuffers {
    alignas(16) uint16_t promoted[kSpec.rows * kSpec.value_dim];
  };
  // The loader looks at a per-key bias. Where keys stream, it also leaves it in shared memory, to
  // be read after the block's stage has been released.
  static constexpr bool kReadsKeyBias = kSpec.has(Feature::kBias) && !kSpec.streams_bias;
  static constexpr bool kStagesKeyBias = kReadsKeyBias && !kSpec.rows_are_keys();
  static constexpr int kKeyBiasStages = kSpec.stages + 1;
  struct KeyBias {
    alignas(16) float values[kKeyBiasStages][kSpec.columns];
  };
  // A paired backward's P, on its way from each warp to its twin, in the order of their registers.
  static constexpr int kProbsStages = 2;
  struct ProbsBuffers {
    alignas(16) uint32_t probs[4 * kWarpgroups][kProbsStages][kSpec.columns / 16][32][4];
  };
  struct Pairing {
    alignas(16) uint32_t claims[kTiles][4];  // the item of each tile, from the block of rank 0
    uint64_t tile_claimed[kTiles];
    tile::PipelineBarriers<kProbsStages> probs_pipeline[4 * kWarpgroups];
  };
  struct NoBuffers {};
  using Extras = std::conditional_t<
      kSpec.adds_dq, DsBuffers,
      std::conditional_t<
          kSpec.streams_bias, BiasBuffers,
          std::conditional_t<kFp8Pv, PromotionBuffers,
                             std::conditional_t<kSpec.paired, ProbsBuffers, NoBuffers>>>>;

  // Barrier                       arrives                    waits
  // tile_announced                planner                    loader and mover
  // tile_wanted                   loader, near a tile's end  planner
  // resident_pipeline[n].full     mover and its copies       warpgroup n
  // resident_pipeline[n].empty    each of its warps          mover
  // qk and vdo_pipeline.full      loader and its copies      consumers
  // qk and vdo_pipeline.empty     each consumer warp         loader
  // ping-pong (named, 1 + n)      the warpgroup before       warpgroup n
  // and in the fused backward:
  // tile_added                    each consumer warp         mover
  // tiles_ended                   mover                      sweeper
  // sweeper_ended                 sweeper                    consumers
  // and in the paired one:
  // tile_claimed                  planner of rank 0          planner of rank 1
  // probs_pipeline[n].full        warp n of rank 0           warp n of rank 1
  // probs_pipeline[n].empty       warp n of rank 1           warp n of rank 0
  struct Shared : Extras {
    Resident resident[kSpec.resident_stages][kWarpgroups];
    StreamedQk qk[kSpec.stages];
    StreamedVdo vdo[kVdoStages];
    Stats stats[kSpec.stages];  // these two travel with `qk`
    Block blocks[kSpec.stages];
    Tile tiles[kTiles];
    tile::PipelineBarriers<kSpec.resident_stages> resident_pipeline[kWarpgroups];
    tile::PipelineBarriers<kSpec.stages> qk_pipeline;
    tile::PipelineBarriers<kVdoStages> vdo_pipeline;
    uint64_t tile_announced[kTiles];
    uint64_t tile_wanted;
    uint64_t tile_added[2];
    uint64_t tiles_ended;
    uint64_t sweeper_ended;
    uint32_t first_unswept;
    std::conditional_t<kStagesKeyBias, KeyBias, NoBuffers> key_bias;
    std::conditional_t<kSpec.paired, Pairing, NoBuffers> pairing;
    alignas(16) uint32_t discarded[4];  // takes the results of idle rows, and prefetches
  };
  static_assert(sizeof(Shared) <= 227 * 1024);
};

}  // namespace oneflash::sm90
