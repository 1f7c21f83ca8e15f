// Every constant of the cost model. All times are microseconds on an H100 SXM, in bfloat16. Other
// chips use them too, since only the order of the estimates matters.
//
// `make refit` measures the first two tables anew. It times every candidate plan of some hundreds
// of drawn calls from CUDA graphs, and fits the constants by least squares on the relative error.
#pragma once

#include <string_view>

namespace oneflash::plan::tuning {

// X(name, microseconds)
#define OF_TIMES(X)                                                                         \
  X(kMemoryMegabyte, 0.385) /* read from or written to memory by the tiled kernels */       \
  X(kDecodeMegabyte, 0.337) /* the same for decode, which only streams */                   \
  X(kCachedMegabyte, 0.326) /* either, for the first kCachedBytes of a call */              \
  X(kLoneMegabyte, 22.7)    /* by one multiprocessor alone, in a preliminary kernel */      \
  X(kHopperLaunch, 6.98)    /* filling and draining a Hopper kernel's pipelines */          \
  X(kBlockwiseLaunch, 4.87)                                                                 \
  X(kDecodeLaunch, 4.43)                                                                    \
  X(kHelperLaunch, 1.54) /* any small kernel */                                             \
  X(kCombineLaunch, 4.71)                                                                   \
  X(kPartialMegabyte, 0.63)   /* of split-KV's results, written and combined */             \
  X(kGqaSplitMegabyte, 0.521) /* of float32 dk and dv, written and added up */              \
  X(kDqSumsMegabyte, 1.78)    /* of the fused backward's float32 dq, cleared and rounded */ \
  X(kMissedMegabyte, 0.0681)  /* that it streams from memory, and not from L2 */            \
  X(kFusedTail, 5.89)         /* rounding the last of it, after the last tile */            \
  X(kOwnDeltaTile, 1.06)      /* what computing delta adds to a tile of dq */               \
  X(kHopperGigaflop, 175)     /* these four stand in for a kernel without a row below */    \
  X(kBlockwiseGigaflop, 450)                                                                \
  X(kTile, 2)                                                                               \
  X(kOptionsMegascore, 39.8) /* what dropout or a score mod adds, on one multiprocessor */

// On one multiprocessor: a step, which is one block of columns for one tile of rows, and what
// starting and finishing the tile adds. Names are the manifest's, without a 16-bit type.
struct KernelTimes {
  std::string_view name;
  double step;
  double tile;
};

// clang-format off
inline constexpr KernelTimes kKernelTimes[] = {
    {"decode_hd64_vd64_c32_b2", 0.329, 1.06},
    {"decode_hd128_vd128_c16_b2", 0.302, 1.53},
    {"decode_hd64_vd64_c32_b2_options", 0.31, 1.3},
    {"decode_hd128_vd128_c16_b2_options", 0.319, 1.41},
    {"decode_hd256_vd256_c16_s128_b2_options", 0.485, 1.76},
    {"sm90_forward_hd32_vd32_skv1_r192_c128_s4_rs3", 0.928, 1.92},
    {"sm90_forward_hd48_vd48_skv1_r192_c128_s4_rs3", 1.17, 1.21},
    {"sm90_forward_hd64_vd64_skv1_r192_c128_s4_rs3", 1.23, 1.57},
    {"sm90_forward_hd48_vd48_skv1_r128_c128_s4_rs3_ro1", 1.03, 0.763},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s4_rs3_ro1", 1.02, 1.3},
    {"sm90_forward_hd80_vd80_skv1_r192_c96_s3_vs2_rs2", 1.13, 1.73},
    {"sm90_forward_hd96_vd96_skv1_r192_c96_s3_vs2_rs2", 0.988, 2.95},
    {"sm90_forward_hd80_vd80_skv1_r128_c128_s3_vs2_rs2_ro1", 1.15, 1.17},
    {"sm90_forward_hd96_vd96_skv1_r128_c128_s3_vs2_rs2_ro1", 1.15, 1.55},
    {"sm90_forward_hd128_vd128_skv1_r128_c128_s3_vs2_rs2", 1.3, 1.53},
    {"sm90_forward_hd128_vd128_skv1_r192_c80_s3_rs2", 1.08, 2.2},
    {"sm90_forward_hd256_vd256_skv1_r128_c80", 1.38, 2.66},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s4_rs2_options", 0.86, 1.93},
    {"sm90_forward_hd128_vd128_skv1_r128_c128_rs2_options", 1.48, 2.14},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s3_rs2_sb1_options", 0.894, 1.21},
    {"sm90_forward_hd128_vd128_skv1_r128_c64_s3_rs2_ro1_sb1_options", 0.771, 1.97},
    {"sm90_forward_hd256_vd256_skv1_r128_c64_s3_vs2_options", 1.56, 2.07},
    {"sm90_gather_hd64_vd64_skv1_r128_c128_s4_rs3_ro1", 1.13, 2.01},
    {"sm90_gather_hd128_vd128_skv1_r128_c128_s3", 0.909, 2.98},
    {"sm90_gather_hd256_vd256_skv1_r128_c64_s3_vs2", 1.43, 1.7},
    {"sm90_backward_hd48_vd48_dq1_r128_c128_s4_rs2_ro2", 1.02, 1.5},
    {"sm90_backward_hd64_vd64_dq1_r128_c128_s4_rs2_ro2", 1.25, 1.54},
    {"sm90_backward_hd48_vd48_dq1_r192_c96_s4_rs2", 0.955, 2.03},
    {"sm90_backward_hd64_vd64_dq1_r192_c96_s4_rs2", 1.32, 1.94},
    {"sm90_backward_hd80_vd80_dq1_r128_c128_s3_vs2", 1.5, 2.05},
    {"sm90_backward_hd96_vd96_dq1_r128_c128_s3_vs2", 1.65, 2},
    {"sm90_backward_hd128_vd128_dq1_r128_c128_s3_vs2", 1.88, 2.29},
    {"sm90_backward_hd256_vd256_dq1_r128_c64_vs1", 2.16, 2.03},
    {"sm90_backward_hd48_vd48_dk1_dv1_r128_r240_c128_s4_rs2_o1_p4", 1.55, 1.35},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_r240_c128_s4_rs2_o1_p4", 1.66, 0.767},
    {"sm90_backward_hd80_vd80_dk1_dv1_r128_r240_c64_s3_rs2", 1.08, 1.98},
    {"sm90_backward_hd96_vd96_dk1_dv1_r128_r240_c64_s3_rs2", 1.12, 2},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_rs2", 1.41, 1.77},
    {"sm90_backward_hd256_vd256_dk1_r128_c64_vs1_r240", 2.16, 2.03},
    {"sm90_backward_hd256_vd256_dv1_r128_c64_s3_vs2", 1.04, 2.02},
    {"sm90_backward_hd64_vd64_dq1_r128_c64_s4_rs2_options", 0.752, 2.19},
    {"sm90_backward_hd128_vd128_dq1_r128_c64_s3_rs2_options", 1.08, 2.19},
    {"sm90_backward_hd64_vd64_dq1_r128_c64_s4_rs2_sb1_options", 0.689, 1.97},
    {"sm90_backward_hd128_vd128_dq1_r128_c64_s3_sb1_options", 1.21, 2},
    {"sm90_backward_hd256_vd256_dq1_r128_c32_s3_options", 1.27, 2.03},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_options", 1.11, 2.15},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_rs2_p4_options", 1.59, 2},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_sb1_options", 0.97, 1.99},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_p4_sb1_options", 1.6, 2},
    {"sm90_backward_hd256_vd256_dk1_r128_c32_s3_options", 1.27, 2},
    {"sm90_backward_hd256_vd256_dv1_r128_c64_s3_vs2_options", 1.85, 2.01},
    {"sm90_fused_hd48_vd48_dk1_dv1_r128_r240_adq1_c128_s3_vs2_p2", 1.92, 1.81},
    {"sm90_fused_hd64_vd64_dk1_dv1_r128_r240_adq1_c128_s3_vs2_p2", 2.06, 1.87},
    {"sm90_fused_hd80_vd80_dk1_dv1_r128_r240_adq1_c64_s3", 1.6, 2.19},
    {"sm90_fused_hd96_vd96_dk1_dv1_r128_r240_adq1_c64_s3", 1.66, 2.11},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3", 1.76, 2},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3_p2_options", 1.71, 1.97},
    {"mma_short_forward_hd32_vd32_r16_c16_w1_b24_dense", 0.0371, 0.105},
    {"mma_short_forward_hd32_vd32_r32_c32_w2_b12_dense", 0.106, 0.146},
    {"mma_short_forward_hd32_vd32_r48_c48_w3_b7_dense", 0.205, 0.192},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b5_dense", 0.314, 0.298},
    {"mma_short_forward_hd64_vd64_r16_c16_w1_b20_dense", 0.062, 0.0875},
    {"mma_short_forward_hd64_vd64_r32_c32_w2_b10_dense", 0.168, 0.165},
    {"mma_short_forward_hd64_vd64_r48_c48_w3_b5_dense", 0.342, 0.251},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_dense", 0.516, 0.334},
    {"mma_short_forward_hd64_vd64_r80_c80_w5_b3_dense", 0.838, 0.373},
    {"mma_short_forward_hd96_vd96_r16_c16_w1_b16_dense", 0.0813, 0.135},
    {"mma_short_forward_hd96_vd96_r32_c32_w2_b8_dense", 0.233, 0.195},
    {"mma_short_forward_hd96_vd96_r64_c64_w4_b3_dense", 0.747, 0.424},
    {"mma_short_forward_hd128_vd128_r16_c16_w1_b12_dense", 0.1, 0.169},
    {"mma_short_forward_hd128_vd128_r64_c48_w4_b3_dense", 0.747, 0.675},
    {"mma_short_forward_hd32_vd32_r48_c48_w3_b5_dense_bias", 0.281, 0.257},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4_dense_bias", 0.556, 0.476},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_dense_bias", 0.862, 0.325},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4", 0.354, 0.3},
    {"mma_short_forward_hd64_vd64_r32_c32_w2_b8", 0.171, 0.154},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4", 0.622, 0.301},
    {"mma_short_forward_hd96_vd96_r64_c48_w4_b3", 0.628, 0.452},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4_options", 0.405, 0.311},
    {"mma_short_forward_hd64_vd64_r64_c32_w4_b4_options", 0.31, 0.309},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r32_c32_w2_s1_b8_dense", 0.177, 0.15},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r64_c64_w4_s1_b3_dense", 1.07, 0.365},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r128_c32_w4_b3_dense", 0.807, 0.605},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r32_c32_w2_s1_b6_dense", 0.416, 0.17},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r64_c32_w4_b3_dense", 0.817, 0.328},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r128_c32_w8_b2_dense", 1.67, 0.72},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd128_vd128_r32_c32_w2_s1_b4_dense", 0.728, 0.326},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd128_vd128_r64_c32_w4_b2_dense", 1.36, 0.628},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r64_c64_w4_s1_b3_dense_bias", 1.09, 0.369},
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
