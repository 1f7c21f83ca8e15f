// Every constant of the cost model. All times are microseconds on an H100 SXM, in bfloat16. Other
// chips use them too, since only the order of the estimates matters.
//
// `make refit` measures the first two tables anew. It times every candidate plan of some hundreds
// of drawn calls from CUDA graphs, and fits the constants by least squares on the relative error.
#pragma once

#include <string_view>

namespace oneflash::plan::tuning {

// X(name, microseconds)
#define OF_TIMES(X)                                                                       \
  X(kMemoryMegabyte, 0.345) /* read from or written to memory by the tiled kernels */     \
  X(kDecodeMegabyte, 0.322) /* the same for decode, which only streams */                 \
  X(kCachedMegabyte, 0.2)   /* either, for the first kCachedBytes of a call */            \
  X(kLoneMegabyte, 24)      /* by one multiprocessor alone, in a preliminary kernel */    \
  X(kHopperLaunch, 3)       /* filling and draining a Hopper kernel's pipelines */        \
  X(kBlockwiseLaunch, 2)                                                                  \
  X(kDecodeLaunch, 3)                                                                     \
  X(kHelperLaunch, 1.5) /* any small kernel */                                            \
  X(kCombineLaunch, 2.5)                                                                  \
  X(kPartialMegabyte, 0.6)  /* of split-KV's results, written and combined */             \
  X(kGqaSplitMegabyte, 0.7) /* of float32 dk and dv, written and added up */              \
  X(kDqSumsMegabyte, 0.4)   /* of the fused backward's float32 dq, cleared and rounded */ \
  X(kMissedMegabyte, 0.05)  /* that it streams from memory, and not from L2 */            \
  X(kFusedTail, 12)         /* rounding the last of it, after the last tile */            \
  X(kOwnDeltaTile, 0.8)     /* what computing delta adds to a tile of dq */               \
  X(kPageBox, 0.05)         /* issuing the copy of 64 columns of one page */              \
  X(kHopperGigaflop, 175)   /* these four stand in for a kernel without a row below */    \
  X(kBlockwiseGigaflop, 450)                                                              \
  X(kTile, 2)                                                                             \
  X(kOptionsMegascore, 50) /* what dropout or a score mod adds, on one multiprocessor */

// On one multiprocessor: a step, which is one block of columns for one tile of rows, and what
// starting and finishing the tile adds. Names are the manifest's, without a 16-bit type.
struct KernelTimes {
  std::string_view name;
  double step;
  double tile;
};

// clang-format off
inline constexpr KernelTimes kKernelTimes[] = {
    {"decode_hd64_vd64_c32_b2", 0.3, 1.2},
    {"decode_hd128_vd128_c16_b2", 0.3, 1.2},
    {"decode_hd64_vd64_c32_b2_options", 0.3, 1.2},
    {"decode_hd128_vd128_c16_b2_options", 0.3, 1.2},
    {"decode_hd256_vd256_c16_s128_b2_options", 0.3, 1.2},
    {"sm90_forward_hd64_vd64_skv1_r192_c128_s4_rs3", 1.19, 2.3},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s4_rs3_ro1", 0.98, 1.55},
    {"sm90_forward_hd80_vd80_skv1_r192_c96_s3_vs2_rs2", 1, 3},
    {"sm90_forward_hd96_vd96_skv1_r192_c96_s3_vs2_rs2", 1.2, 3},
    {"sm90_forward_hd128_vd128_skv1_r128_c128_s3_vs2_rs2", 1.36, 1.55},
    {"sm90_forward_hd128_vd128_skv1_r192_c80_s3_rs2", 1.21, 2.3},
    {"sm90_forward_hd256_vd256_skv1_r128_c80", 1.78, 2},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s4_rs2_options", 0.82, 2},
    {"sm90_forward_hd128_vd128_skv1_r128_c128_rs2_options", 1.64, 2},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s3_rs2_sb1_options", 0.82, 2},
    {"sm90_forward_hd128_vd128_skv1_r128_c64_s3_rs2_ro1_sb1_options", 0.82, 2},
    {"sm90_forward_hd256_vd256_skv1_r128_c64_s3_vs2_options", 1.64, 2},
    {"sm90_gather_hd64_vd64_skv1_r128_c128_s4_rs3_ro1", 1.1, 2},
    {"sm90_gather_hd128_vd128_skv1_r128_c128_s3", 1.45, 2.5},
    {"sm90_gather_hd128_vd128_skv1_r128_c128_s3_o1", 1.43, 2},
    {"sm90_gather_hd256_vd256_skv1_r128_c64_s3_vs2", 1.43, 2},
    {"sm90_backward_hd64_vd64_dq1_r128_c128_s4_rs2_ro2", 1.19, 1.55},
    {"sm90_backward_hd64_vd64_dq1_r192_c96_s4_rs2", 1.21, 2.3},
    {"sm90_backward_hd96_vd96_dq1_r128_c128_s3_vs2", 1.6, 2},
    {"sm90_backward_hd128_vd128_dq1_r128_c128_s3_vs2", 2.14, 2},
    {"sm90_backward_hd256_vd256_dq1_r128_c64_vs1", 2.14, 2},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_r240_c128_s4_rs2_o1_p4", 1.43, 2},
    {"sm90_backward_hd96_vd96_dk1_dv1_r128_r240_c64_s3_rs2", 1.07, 2},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_rs2", 1.43, 2},
    {"sm90_backward_hd256_vd256_dk1_r128_c64_vs1_r240", 2.14, 2},
    {"sm90_backward_hd256_vd256_dv1_r128_c64_s3_vs2", 1.43, 2},
    {"sm90_backward_hd64_vd64_dq1_r128_c64_s4_rs2_options", 0.615, 2},
    {"sm90_backward_hd128_vd128_dq1_r128_c64_s3_rs2_options", 1.23, 2},
    {"sm90_backward_hd64_vd64_dq1_r128_c64_s4_rs2_sb1_options", 0.615, 2},
    {"sm90_backward_hd128_vd128_dq1_r128_c64_s3_sb1_options", 1.23, 2},
    {"sm90_backward_hd256_vd256_dq1_r128_c32_s3_options", 1.23, 2},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_options", 0.82, 2},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_rs2_p4_options", 1.64, 2},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_sb1_options", 0.82, 2},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_p4_sb1_options", 1.64, 2},
    {"sm90_backward_hd256_vd256_dk1_r128_c32_s3_options", 1.23, 2},
    {"sm90_backward_hd256_vd256_dv1_r128_c64_s3_vs2_options", 1.64, 2},
    {"sm90_fused_hd64_vd64_dk1_dv1_r128_r240_adq1_c128_s3_vs2_p2", 1.78, 2},
    {"sm90_fused_hd96_vd96_dk1_dv1_r128_r240_adq1_c64_s3", 1.34, 2},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3", 1.78, 2},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3_p2_options", 2.05, 2},
    {"mma_short_forward_hd32_vd32_r16_c16_w1_b24_dense", 0.0221, 0.075},
    {"mma_short_forward_hd32_vd32_r32_c32_w2_b12_dense", 0.0885, 0.15},
    {"mma_short_forward_hd32_vd32_r48_c48_w3_b7_dense", 0.199, 0.225},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b5_dense", 0.354, 0.3},
    {"mma_short_forward_hd32_vd32_r128_c48_w4_b3_dense", 0.531, 0.6},
    {"mma_short_forward_hd64_vd64_r16_c16_w1_b20_dense", 0.0369, 0.075},
    {"mma_short_forward_hd64_vd64_r32_c32_w2_b10_dense", 0.147, 0.15},
    {"mma_short_forward_hd64_vd64_r48_c48_w3_b5_dense", 0.332, 0.225},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_dense", 0.59, 0.3},
    {"mma_short_forward_hd64_vd64_r80_c80_w5_b3_dense", 0.922, 0.375},
    {"mma_short_forward_hd96_vd96_r16_c16_w1_b16_dense", 0.0516, 0.112},
    {"mma_short_forward_hd96_vd96_r32_c32_w2_b8_dense", 0.206, 0.225},
    {"mma_short_forward_hd96_vd96_r64_c64_w4_b3_dense", 0.826, 0.45},
    {"mma_short_forward_hd128_vd128_r16_c16_w1_b12_dense", 0.0664, 0.15},
    {"mma_short_forward_hd128_vd128_r64_c48_w4_b3_dense", 0.796, 0.6},
    {"mma_short_forward_hd32_vd32_r48_c48_w3_b5_dense_bias", 0.199, 0.225},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4_dense_bias", 0.354, 0.3},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_dense_bias", 0.59, 0.3},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4", 0.354, 0.3},
    {"mma_short_forward_hd64_vd64_r32_c32_w2_b8", 0.147, 0.15},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4", 0.59, 0.3},
    {"mma_short_forward_hd96_vd96_r64_c48_w4_b3", 0.619, 0.45},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4_options", 0.354, 0.3},
    {"mma_short_forward_hd64_vd64_r64_c32_w4_b4_options", 0.295, 0.3},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r32_c32_w2_s1_b8_dense", 0.177, 0.15},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r64_c64_w4_s1_b3_dense", 0.708, 0.3},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r128_c32_w4_b3_dense", 0.708, 0.6},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r32_c32_w2_s1_b6_dense", 0.324, 0.15},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r64_c32_w4_b3_dense", 0.649, 0.3},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r128_c32_w8_b2_dense", 1.3, 0.6},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd128_vd128_r32_c32_w2_s1_b4_dense", 0.619, 0.3},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd128_vd128_r64_c32_w4_b2_dense", 1.24, 0.6},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r64_c64_w4_s1_b3_dense_bias", 0.708, 0.3},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r64_c32_w4_b3", 0.649, 0.3},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r64_c64_w4_s1_b2_options", 1.3, 0.3},
};
// clang-format on

// The rest are not fitted. Each was found by timing both sides of it.

// What stays in L2 from the kernel that made a call's inputs: half of the H100's.
inline constexpr double kCachedBytes = 24e6;
// From this time on, the launch that clears a counter is under 1% of an evenly tiled forward.
inline constexpr double kLeastTimeToClaim = 150;
// A preliminary kernel runs beside its reader if that takes so many times as long as it would on
// the whole GPU at kLoneMegabyte. Otherwise the reader would catch up with it.
inline constexpr double kLeastRatioToOverlap = 16;
// From so many tiles for each multiprocessor, the fused backward gains more from leaving half of L2
// to the sums of dq than it loses by a worse order of tiles.
inline constexpr int kLeastRoundsToHalveSections = 12;
// Below so many keys, decode's combine costs more than splitting saves.
inline constexpr int kLeastKeysToSplit = 384;

}  // namespace oneflash::plan::tuning
