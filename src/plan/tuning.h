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
  X(kMemoryMegabyte, 0.351)  /* read from or written to memory by the tiled kernels */      \
  X(kDecodeMegabyte, 0.325)  /* the same for decode, which only streams */                  \
  X(kRereadMegabyte, 0.0124) /* that decode reads again, for each further tile of rows */   \
  X(kCachedMegabyte, 0.32)   /* the first two, for the first kCachedBytes of a call */      \
  X(kLoneMegabyte, 20.8)     /* by one multiprocessor alone, in a preliminary kernel */     \
  X(kHopperLaunch, 6.03)     /* filling and draining a Hopper kernel's pipelines */         \
  X(kBlockwiseLaunch, 4.08)                                                                 \
  X(kDecodeLaunch, 2.6)                                                                     \
  X(kHelperLaunch, 1.27) /* any small kernel */                                             \
  X(kCombineLaunch, 4.78)                                                                   \
  X(kPartialMegabyte, 0.632)  /* of split-KV's results, written and combined */             \
  X(kGqaSplitMegabyte, 0.545) /* of float32 dk and dv, written and added up */              \
  X(kDqSumsMegabyte, 1.91)    /* of the fused backward's float32 dq, cleared and rounded */ \
  X(kMissedMegabyte, 0.0563)  /* that it streams from memory, and not from L2 */            \
  X(kFusedTail, 4.98)         /* rounding the last of it, after the last tile */            \
  X(kOwnDeltaTile, 0.978)     /* what computing delta adds to a tile of dq */               \
  X(kHopperGigaflop, 155)     /* these four stand in for a kernel without a row below */    \
  X(kBlockwiseGigaflop, 450)                                                                \
  X(kTile, 1.97)                                                                            \
  X(kOptionsMegascore, 13.6) /* what dropout or a score mod adds, on one multiprocessor */

// On one multiprocessor: a step, which is one block of columns for one tile of rows, and what
// starting and finishing the tile adds. Names are the manifest's, without a 16-bit type.
struct KernelTimes {
  std::string_view name;
  double step;
  double tile;
};

// clang-format off
inline constexpr KernelTimes kKernelTimes[] = {
    {"decode_hd64_vd64_c32_b2", 0.355, 1.4},
    {"decode_hd128_vd128_c16_b2", 0.294, 2.24},
    {"decode_hd64_vd64_c32_b2_options", 0.588, 2.26},
    {"decode_hd128_vd128_c16_b2_options", 0.684, 2.6},
    {"decode_hd256_vd256_c16_s128_b2_options", 0.501, 3.57},
    {"sm90_forward_hd32_vd32_skv1_r192_c128_s4_rs3", 1.07, 1.77},
    {"sm90_forward_hd48_vd48_skv1_r192_c128_s4_rs3", 1.21, 1.03},
    {"sm90_forward_hd64_vd64_skv1_r192_c128_s4_rs3", 1.27, 1.56},
    {"sm90_forward_hd48_vd48_skv1_r128_c128_s4_rs3_ro1", 1.08, 0.561},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s4_rs3_ro1", 1.05, 1.28},
    {"sm90_forward_hd80_vd80_skv1_r192_c96_s3_vs2_rs2", 1.18, 1.74},
    {"sm90_forward_hd96_vd96_skv1_r192_c96_s3_vs2_rs2", 1.12, 2.39},
    {"sm90_forward_hd80_vd80_skv1_r128_c128_s3_vs2_rs2_ro1", 1.2, 1.25},
    {"sm90_forward_hd96_vd96_skv1_r128_c128_s3_vs2_rs2_ro1", 1.14, 1.9},
    {"sm90_forward_hd128_vd128_skv1_r128_c128_s3_vs2_rs2", 1.38, 1.45},
    {"sm90_forward_hd128_vd128_skv1_r192_c80_s3_rs2", 1.17, 1.94},
    {"sm90_forward_hd256_vd256_skv1_r128_c80", 1.41, 3.82},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s4_rs2_options", 0.953, 2.42},
    {"sm90_forward_hd128_vd128_skv1_r128_c128_rs2_options", 1.37, 2.96},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s3_rs2_sb1_options", 1.59, 1.14},
    {"sm90_forward_hd128_vd128_skv1_r128_c64_s3_rs2_ro1_sb1_options", 0.926, 2.13},
    {"sm90_forward_hd256_vd256_skv1_r128_c64_s3_vs2_options", 1.55, 2.52},
    {"sm90_gather_hd64_vd64_skv1_r128_c128_s4_rs3_ro1", 1.21, 1.82},
    {"sm90_gather_hd128_vd128_skv1_r128_c128_s3", 1.58, 2.12},
    {"sm90_gather_hd256_vd256_skv1_r128_c64_s3_vs2", 1.51, 1.41},
    {"sm90_backward_hd48_vd48_dq1_r128_c128_s4_rs2_ro2", 0.904, 1.55},
    {"sm90_backward_hd64_vd64_dq1_r128_c128_s4_rs2_ro2", 1.25, 1.82},
    {"sm90_backward_hd48_vd48_dq1_r192_c96_s4_rs2", 0.792, 2.03},
    {"sm90_backward_hd64_vd64_dq1_r192_c96_s4_rs2", 1.34, 2.04},
    {"sm90_backward_hd80_vd80_dq1_r128_c128_s3_vs2", 1.42, 2.84},
    {"sm90_backward_hd96_vd96_dq1_r128_c128_s3_vs2", 1.69, 2.09},
    {"sm90_backward_hd128_vd128_dq1_r128_c128_s3_vs2", 1.81, 3.41},
    {"sm90_backward_hd256_vd256_dq1_r128_c64_vs1", 2.19, 2.32},
    {"sm90_backward_hd48_vd48_dk1_dv1_r128_r240_c128_s4_rs2_o1_p4", 1.76, 1.03},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_r240_c128_s4_rs2_o1_p4", 1.7, 0.526},
    {"sm90_backward_hd80_vd80_dk1_dv1_r128_r240_c64_s3_rs2", 1.17, 2.28},
    {"sm90_backward_hd96_vd96_dk1_dv1_r128_r240_c64_s3_rs2", 1.22, 2.1},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_rs2", 1.4, 1.43},
    {"sm90_backward_hd256_vd256_dk1_r128_c64_vs1_r240", 2.18, 2.12},
    {"sm90_backward_hd256_vd256_dv1_r128_c64_s3_vs2", 1.04, 2.1},
    {"sm90_backward_hd64_vd64_dq1_r128_c64_s4_rs2_options", 0.661, 2.58},
    {"sm90_backward_hd128_vd128_dq1_r128_c64_s3_rs2_options", 0.793, 3.29},
    {"sm90_backward_hd64_vd64_dq1_r128_c64_s4_rs2_sb1_options", 0.901, 1.42},
    {"sm90_backward_hd128_vd128_dq1_r128_c64_s3_sb1_options", 1.35, 2.11},
    {"sm90_backward_hd256_vd256_dq1_r128_c32_s3_options", 1.16, 2.11},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_options", 1.19, 2.47},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_rs2_p4_options", 1.55, 2.34},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_sb1_options", 1.57, 1.47},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_p4_sb1_options", 1.86, 2.12},
    {"sm90_backward_hd256_vd256_dk1_r128_c32_s3_options", 1.16, 2},
    {"sm90_backward_hd256_vd256_dv1_r128_c64_s3_vs2_options", 2.29, 2.02},
    {"sm90_fused_hd48_vd48_dk1_dv1_r128_r240_adq1_c128_s3_vs2_p2", 2, 1.26},
    {"sm90_fused_hd64_vd64_dk1_dv1_r128_r240_adq1_c128_s3_vs2_p2", 2.04, 1.73},
    {"sm90_fused_hd80_vd80_dk1_dv1_r128_r240_adq1_c64_s3", 1.63, 3.19},
    {"sm90_fused_hd96_vd96_dk1_dv1_r128_r240_adq1_c64_s3", 1.67, 2.61},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3", 1.74, 1.59},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3_p2_options", 1.49, 1.74},
    {"mma_short_forward_hd32_vd32_r16_c16_w1_b24_dense", 0.045, 0.0926},
    {"mma_short_forward_hd32_vd32_r32_c32_w2_b12_dense", 0.11, 0.168},
    {"mma_short_forward_hd32_vd32_r48_c48_w3_b7_dense", 0.226, 0.173},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b5_dense", 0.311, 0.38},
    {"mma_short_forward_hd64_vd64_r16_c16_w1_b20_dense", 0.0623, 0.114},
    {"mma_short_forward_hd64_vd64_r32_c32_w2_b10_dense", 0.167, 0.19},
    {"mma_short_forward_hd64_vd64_r48_c48_w3_b5_dense", 0.339, 0.278},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_dense", 0.518, 0.336},
    {"mma_short_forward_hd64_vd64_r80_c80_w5_b3_dense", 0.837, 0.371},
    {"mma_short_forward_hd96_vd96_r16_c16_w1_b16_dense", 0.0996, 0.157},
    {"mma_short_forward_hd96_vd96_r32_c32_w2_b8_dense", 0.251, 0.17},
    {"mma_short_forward_hd96_vd96_r64_c64_w4_b3_dense", 0.792, 0.337},
    {"mma_short_forward_hd128_vd128_r16_c16_w1_b12_dense", 0.109, 0.163},
    {"mma_short_forward_hd128_vd128_r64_c48_w4_b3_dense", 0.678, 0.934},
    {"mma_short_forward_hd32_vd32_r48_c48_w3_b5_dense_bias", 0.483, 0.233},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4_dense_bias", 0.628, 0.773},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_dense_bias", 1.03, 0.346},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4", 0.354, 0.3},
    {"mma_short_forward_hd64_vd64_r32_c32_w2_b8", 0.233, 0.156},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4", 0.606, 0.312},
    {"mma_short_forward_hd96_vd96_r64_c48_w4_b3", 0.638, 0.458},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4_options", 0.566, 0.337},
    {"mma_short_forward_hd64_vd64_r64_c32_w4_b4_options", 0.357, 0.347},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r32_c32_w2_s1_b8_dense", 0.177, 0.15},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r64_c64_w4_s1_b3_dense", 1.23, 0.384},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r128_c32_w4_b3_dense", 0.902, 0.602},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r32_c32_w2_s1_b6_dense", 0.501, 0.184},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r64_c32_w4_b3_dense", 0.952, 0.315},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r128_c32_w8_b2_dense", 1.58, 0.958},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd128_vd128_r32_c32_w2_s1_b4_dense", 0.881, 0.355},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd128_vd128_r64_c32_w4_b2_dense", 1.52, 0.673},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r64_c64_w4_s1_b3_dense_bias", 2.41, 0.499},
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
