// The compile-time choices behind one kernel: a row of manifest.cmake. A family reads the fields
// that it needs.
#pragma once

#include "core/features.h"

namespace oneflash {

inline constexpr int kMaxParamsBytes = 4096;  // that a kernel may take under driver 525

struct KernelSpec {
  DType dtype = DType::kAbsent;
  int head_dim = 0;  // the largest that it takes
  int value_dim = 0;
  int rows = 0;       // of a tile of scores: the side whose operands stay, queries in the forward
  int columns = 0;    // the side whose operands stream past
  int stages = 2;     // buffers for the streamed operands
  Features features;  // all that it serves; it holds no code for the others

  bool split_kv = false;  // a forward that can split keys and pack GQA heads; see core/schedule.h

  // The gradients that a backward kernel produces. With dk or dv, rows are keys.
  bool dq = false;
  bool dk = false;
  bool dv = false;
  bool adds_dq = false;  // a dk and dv kernel also adds up dq, in no fixed order

  // mma and simt
  int warps = 0;
  int blocks = 1;        // thread blocks that must fit a multiprocessor's registers
  bool owns_dq = false;  // a fused backward whose tile holds all the keys, and so stores dq
  int slice = 0;         // the columns of a result that a thread block holds; 0 for all
  bool lean = false;     // not to spill, it keeps its Task in shared memory and rereads its lane

  // decode
  bool fma = false;  // its GEMMs need no tensor cores

  // sm90
  int vdo_stages = 0;         // for V or dO, where not `stages`
  int resident_stages = 1;    // buffers for the operands that stay
  int register_operands = 0;  // how many of those are copied to registers
  int registers = 232;        // of a consumer thread, where there are two warpgroups of them
  int prefetch = 8;           // how many of a lane's lse and delta values are read ahead
  bool overlap = false;       // P is computed while dP's product still runs
  bool streams_bias = false;  // a 16-bit bias comes by TMA, with the first streamed operand
  bool paired = false;        // two thread blocks share a tile; see sm90/paired_backward.cuh
  int promotion_blocks = 0;   // if not 0, P V runs in FP8, promoted after so many blocks

  int variant = 0;  // for tuning: the row is used only when ONEFLASH_VARIANT names this number

  constexpr bool has(Feature feature) const { return features.has(feature); }
  // Every sequence then has the tensors' own lengths.
  constexpr bool is_dense() const { return !features.has_any(kIndexFeatures); }
  constexpr bool rows_are_keys() const { return dk || dv; }
};

// What a family's Layout has unless it says otherwise. The host reads a Layout too, so it lives in
// a header without device code.
struct DefaultLayout {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;  // the least that must fit
  static constexpr int kClusterBlocks = 1;
  struct Shared {};
};

}  // namespace oneflash
