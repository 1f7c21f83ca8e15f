// What the host and the kernels of the mma and simt back ends agree on.
//
// A thread block takes one tile of rows and walks through blocks of columns. It multiplies two
// pairs of operands, "qk" (0), which is head_dim wide, and "vdo" (1), which is value_dim wide:
//
//   kernel    rows      their operands   the columns' operands
//   forward   queries   Q, qv            K, V
//   dq        queries   Q, dO            K, V
//   dk, dv    keys      K, V             Q, dO
//
// In forward mode, operands 2 and 3 are the tangents of 0 and 1. With indices, a tile has one
// query, whose heads take the place of the queries; see core/key_list.h.
//
// Results wider than a kernel's registers are cut into slices, each with a thread block of its own
// that computes the scores again.
#pragma once

#include <type_traits>

#include "core/schedule.h"
#include "kernels/common/scatter.h"
#include "kernels/spec.h"
#include "kernels/tile/swizzle.h"

namespace oneflash::blockwise {

// How an operand's rows reach shared memory, 16 bytes at a time.
enum class Route : int32_t {
  kCopy,    // as they are
  kWiden,   // from aligned 8-byte pieces of a type half as wide
  kGather,  // element by element, whatever the type and strides
};

struct Operand {
  Tensor tensor;
  int32_t columns;  // 0 if it is absent
  Route route;
};

inline constexpr int kQuerySide = 0;
inline constexpr int kKeySide = 1;
inline constexpr int kTail = 2;     // see wgmma/layout.h
inline constexpr int kTangent = 2;  // from an operand's number to its tangent's

struct Params {
  Problem problem;
  Schedule schedule;
  Operand operands[2][4];  // by side, then by number
  uint32_t first_item;     // of this launch
  int32_t slices;
  Divisor heads;  // these three spare a short, dense kernel its divisions
  Divisor tiles;  // of a sequence
  Divisor group;
  bool is_dense;            // the first two then describe its items
  bool measures_delta;      // the dq kernel sums P * dP into delta
  bool dbias_is_shared;     // several scores add into each element of dbias
  bool values_are_in_keys;  // see wgmma/layout.h
  Tensor row_factors;       // what simt/renormalise.cuh writes
  float* dq_sums;           // the fused kernel's; null if another kernel produces dq

  // With indices. The dq kernel fills `row_factors`, if it is given, in place of dq; or with a
  // first scatter it makes dbias alone. Those of the other kernels are for dk and dv.
  common::Scatter scatters[2];
  int32_t list_tiles;  // for a query and key head

  // For the kernels of wgmma/layout.h.
  uint32_t items;  // no more than this many
  // The columns' operands are as wide as the kernel's, and their tail has the strides of the rest.
  bool has_whole_columns;
  bool prefetches;         // the next keys into L2
  int32_t gqa_splits = 1;  // see plan/gqa_split.h: key head h reads head h / gqa_splits of k and v
};

// Each query's lse and delta, where queries are columns: for this block and for the next.
template <int kColumns>
struct alignas(16) StatsBuffers {
  float lses[2][kColumns];
  float deltas[2][kColumns];
};

// Tiles lie end to end as bytes, since their alignment would pad what follows them.
template <int kTileBytes, int kStatsColumns>
struct alignas(16) SharedTiles {
  unsigned char tiles[kTileBytes];
  StatsBuffers<kStatsColumns> stats;
};
template <int kTileBytes>
struct alignas(16) SharedTiles<kTileBytes, 0> {
  unsigned char tiles[kTileBytes];
};

// Room for a Task, in a kernel whose registers have none.
struct alignas(8) TaskSlot {
  unsigned char bytes[192];
};

// The columns that any of a warp's rows see, and those that all of them do.
struct alignas(16) WarpReach {
  Range seen;
  Range clear;
};

template <typename Tiles, int kWarps>
struct LeanShared : Tiles {
  TaskSlot task;
  WarpReach reach[kWarps];
};

template <KernelSpec kSpec, typename Tiles>
using SharedOf = std::conditional_t<kSpec.lean, LeanShared<Tiles, kSpec.warps>, Tiles>;

template <KernelSpec kSpec>
struct Shape : DefaultLayout {
  static constexpr bool kByKeys = kSpec.rows_are_keys();
  static constexpr bool kForward = !kSpec.dq && !kByKeys;
  static constexpr int kRowSide = kByKeys ? kKeySide : kQuerySide;
  static constexpr int kColumnSide = 1 - kRowSide;

  static constexpr int kThreads = 32 * kSpec.warps;
  static constexpr int kBlocksPerMultiprocessor = kSpec.blocks;
  static constexpr int kElementBytes = bytes_of(kSpec.dtype);
  static constexpr int kStatsColumns = kByKeys ? kSpec.columns : 0;
  static constexpr bool kIndexed = kSpec.has(Feature::kIndices);
  static constexpr bool kTangents = kSpec.has(Feature::kTangents);

  // The columns that a thread block holds of dq or dk, and of out or dv.
  static constexpr int kQkSlice = kSpec.slice != 0 ? kSpec.slice : kSpec.head_dim;
  static constexpr int kVdoSlice = kSpec.slice != 0 ? kSpec.slice : kSpec.value_dim;

  template <int kRows, int kColumns>
  using Tile = tile::SwizzledTile<kRows, kColumns * kElementBytes>;
};

// The rows' operands stay in shared memory, beside one block of each of the columns' operands.
template <KernelSpec kSpec>
struct ResidentLayout : Shape<kSpec> {
  using S = Shape<kSpec>;
  using RowsQk = typename S::template Tile<kSpec.rows, kSpec.head_dim>;
  using RowsVdo = typename S::template Tile<kSpec.rows, kSpec.value_dim>;
  using ColumnsQk = typename S::template Tile<kSpec.columns, kSpec.head_dim>;
  using ColumnsVdo = typename S::template Tile<kSpec.columns, S::kVdoSlice>;
  static_assert(S::kForward || kSpec.slice == 0);

  static constexpr int kCopies = S::kTangents ? 2 : 1;  // a tangent follows its operand
  static constexpr int kRowsVdoAt = kCopies * RowsQk::kBytes;
  static constexpr int kColumnsQkAt = kRowsVdoAt + (S::kForward ? 0 : RowsVdo::kBytes);
  static constexpr int kColumnsVdoAt = kColumnsQkAt + kCopies * ColumnsQk::kBytes;
  using Shared =
      SharedOf<kSpec, SharedTiles<kColumnsVdoAt + kCopies * ColumnsVdo::kBytes, S::kStatsColumns>>;
};

// Nothing stays: every operand passes through two stages in panels, so heads may have any size.
template <KernelSpec kSpec>
struct PanelLayout : Shape<kSpec> {
  using Panel = tile::SwizzledTile<64, tile::kPanelWidth>;
  static_assert(kSpec.columns == Panel::kRows && kSpec.rows % Panel::kRows == 0);

  static constexpr int kRowPanels = kSpec.rows / Panel::kRows;
  static constexpr int kStageBytes = (kRowPanels + 1) * Panel::kBytes;
  using Shared = SharedTiles<2 * kStageBytes, Shape<kSpec>::kStatsColumns>;
};

}  // namespace oneflash::blockwise
