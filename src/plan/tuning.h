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
  X(kMemoryMegabyte, 0.357) /* read from or written to memory by the tiled kernels */       \
  X(kDecodeMegabyte, 0.323) /* the same for decode, which only streams */                   \
  X(kRereadMegabyte, 0.06)  /* that decode reads again, for each further tile of rows */    \
  X(kCachedMegabyte, 0.319) /* the first two, for the first kCachedBytes of a call */       \
  X(kLoneMegabyte, 21.9)    /* by one multiprocessor alone, in a preliminary kernel */      \
  X(kHopperLaunch, 6.11)    /* filling and draining a Hopper kernel's pipelines */          \
  X(kBlockwiseLaunch, 4.23)                                                                 \
  X(kDecodeLaunch, 3.37)                                                                    \
  X(kHelperLaunch, 1.47) /* any small kernel */                                             \
  X(kCombineLaunch, 4.61)                                                                   \
  X(kPartialMegabyte, 0.614)  /* of split-KV's results, written and combined */             \
  X(kGqaSplitMegabyte, 0.542) /* of float32 dk and dv, written and added up */              \
  X(kDqSumsMegabyte, 1.82)    /* of the fused backward's float32 dq, cleared and rounded */ \
  X(kMissedMegabyte, 0.098)   /* that it streams from memory, and not from L2 */            \
  X(kFusedTail, 4.9)          /* rounding the last of it, after the last tile */            \
  X(kOwnDeltaTile, 1.13)      /* what computing delta adds to a tile of dq */               \
  X(kHopperGigaflop, 161)     /* these four stand in for a kernel without a row below */    \
  X(kBlockwiseGigaflop, 450)                                                                \
  X(kTile, 1.99)                                                                            \
  X(kOptionsMegascore, 26.1) /* what dropout or a score mod adds, on one multiprocessor */

// On one multiprocessor: a step, which is one block of columns for one tile of rows, and what
// starting and finishing the tile adds. Names are the manifest's, without a 16-bit type.
struct KernelTimes {
  std::string_view name;
  double step;
  double tile;
};

// clang-format off
inline constexpr KernelTimes kKernelTimes[] = {
    {"decode_hd64_vd64_c32_b2", 0.348, 1.02},
    {"decode_hd128_vd128_c16_b2", 0.313, 1.71},
    {"decode_hd64_vd64_c32_b2_options", 0.531, 1.54},
    {"decode_hd128_vd128_c16_b2_options", 0.637, 1.67},
    {"decode_hd256_vd256_c16_s128_b2_options", 0.525, 2.5},
    {"sm90_forward_hd32_vd32_skv1_r192_c128_s4_rs3", 1.02, 1.85},
    {"sm90_forward_hd48_vd48_skv1_r192_c128_s4_rs3", 1.2, 1.13},
    {"sm90_forward_hd64_vd64_skv1_r192_c128_s4_rs3", 1.27, 1.55},
    {"sm90_forward_hd48_vd48_skv1_r128_c128_s4_rs3_ro1", 1.06, 0.662},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s4_rs3_ro1", 1.05, 1.27},
    {"sm90_forward_hd80_vd80_skv1_r192_c96_s3_vs2_rs2", 1.17, 1.7},
    {"sm90_forward_hd96_vd96_skv1_r192_c96_s3_vs2_rs2", 1.09, 2.72},
    {"sm90_forward_hd80_vd80_skv1_r128_c128_s3_vs2_rs2_ro1", 1.18, 1.2},
    {"sm90_forward_hd96_vd96_skv1_r128_c128_s3_vs2_rs2_ro1", 1.14, 1.72},
    {"sm90_forward_hd128_vd128_skv1_r128_c128_s3_vs2_rs2", 1.39, 1.39},
    {"sm90_forward_hd128_vd128_skv1_r192_c80_s3_rs2", 1.17, 1.88},
    {"sm90_forward_hd256_vd256_skv1_r128_c80", 1.41, 3.24},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s4_rs2_options", 0.915, 1.98},
    {"sm90_forward_hd128_vd128_skv1_r128_c128_rs2_options", 1.44, 2.41},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s3_rs2_sb1_options", 1.19, 1.23},
    {"sm90_forward_hd128_vd128_skv1_r128_c64_s3_rs2_ro1_sb1_options", 0.824, 2.03},
    {"sm90_forward_hd256_vd256_skv1_r128_c64_s3_vs2_options", 1.54, 2.18},
    {"sm90_gather_hd64_vd64_skv1_r128_c128_s4_rs3_ro1", 1.18, 1.99},
    {"sm90_gather_hd128_vd128_skv1_r128_c128_s3", 1.31, 2.79},
    {"sm90_gather_hd256_vd256_skv1_r128_c64_s3_vs2", 1.45, 1.55},
    {"sm90_backward_hd48_vd48_dq1_r128_c128_s4_rs2_ro2", 0.96, 1.48},
    {"sm90_backward_hd64_vd64_dq1_r128_c128_s4_rs2_ro2", 1.27, 1.61},
    {"sm90_backward_hd48_vd48_dq1_r192_c96_s4_rs2", 0.863, 1.99},
    {"sm90_backward_hd64_vd64_dq1_r192_c96_s4_rs2", 1.35, 1.94},
    {"sm90_backward_hd80_vd80_dq1_r128_c128_s3_vs2", 1.44, 2.22},
    {"sm90_backward_hd96_vd96_dq1_r128_c128_s3_vs2", 1.75, 2.04},
    {"sm90_backward_hd128_vd128_dq1_r128_c128_s3_vs2", 1.85, 2.88},
    {"sm90_backward_hd256_vd256_dq1_r128_c64_vs1", 2.2, 2.11},
    {"sm90_backward_hd48_vd48_dk1_dv1_r128_r240_c128_s4_rs2_o1_p4", 1.69, 1.17},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_r240_c128_s4_rs2_o1_p4", 1.7, 0.638},
    {"sm90_backward_hd80_vd80_dk1_dv1_r128_r240_c64_s3_rs2", 1.17, 2.02},
    {"sm90_backward_hd96_vd96_dk1_dv1_r128_r240_c64_s3_rs2", 1.22, 2.04},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_rs2", 1.41, 1.57},
    {"sm90_backward_hd256_vd256_dk1_r128_c64_vs1_r240", 2.19, 2.05},
    {"sm90_backward_hd256_vd256_dv1_r128_c64_s3_vs2", 1.05, 2.04},
    {"sm90_backward_hd64_vd64_dq1_r128_c64_s4_rs2_options", 0.756, 2.27},
    {"sm90_backward_hd128_vd128_dq1_r128_c64_s3_rs2_options", 0.997, 2.53},
    {"sm90_backward_hd64_vd64_dq1_r128_c64_s4_rs2_sb1_options", 0.78, 1.67},
    {"sm90_backward_hd128_vd128_dq1_r128_c64_s3_sb1_options", 1.26, 2.04},
    {"sm90_backward_hd256_vd256_dq1_r128_c32_s3_options", 1.29, 2.06},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_options", 1.21, 2.22},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_rs2_p4_options", 1.63, 2.03},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_sb1_options", 1.18, 1.7},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_p4_sb1_options", 1.69, 2.04},
    {"sm90_backward_hd256_vd256_dk1_r128_c32_s3_options", 1.29, 2},
    {"sm90_backward_hd256_vd256_dv1_r128_c64_s3_vs2_options", 2.04, 2.02},
    {"sm90_fused_hd48_vd48_dk1_dv1_r128_r240_adq1_c128_s3_vs2_p2", 1.99, 1.6},
    {"sm90_fused_hd64_vd64_dk1_dv1_r128_r240_adq1_c128_s3_vs2_p2", 2.09, 1.82},
    {"sm90_fused_hd80_vd80_dk1_dv1_r128_r240_adq1_c64_s3", 1.65, 2.48},
    {"sm90_fused_hd96_vd96_dk1_dv1_r128_r240_adq1_c64_s3", 1.83, 2.24},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3", 1.76, 2},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3_p2_options", 1.66, 2},
    {"mma_short_forward_hd32_vd32_r16_c16_w1_b24_dense", 0.0425, 0.0997},
    {"mma_short_forward_hd32_vd32_r32_c32_w2_b12_dense", 0.11, 0.16},
    {"mma_short_forward_hd32_vd32_r48_c48_w3_b7_dense", 0.219, 0.18},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b5_dense", 0.315, 0.354},
    {"mma_short_forward_hd64_vd64_r16_c16_w1_b20_dense", 0.0634, 0.0989},
    {"mma_short_forward_hd64_vd64_r32_c32_w2_b10_dense", 0.167, 0.187},
    {"mma_short_forward_hd64_vd64_r48_c48_w3_b5_dense", 0.341, 0.269},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_dense", 0.517, 0.338},
    {"mma_short_forward_hd64_vd64_r80_c80_w5_b3_dense", 0.834, 0.377},
    {"mma_short_forward_hd96_vd96_r16_c16_w1_b16_dense", 0.0979, 0.148},
    {"mma_short_forward_hd96_vd96_r32_c32_w2_b8_dense", 0.242, 0.182},
    {"mma_short_forward_hd96_vd96_r64_c64_w4_b3_dense", 0.757, 0.383},
    {"mma_short_forward_hd128_vd128_r16_c16_w1_b12_dense", 0.107, 0.168},
    {"mma_short_forward_hd128_vd128_r64_c48_w4_b3_dense", 0.712, 0.767},
    {"mma_short_forward_hd32_vd32_r48_c48_w3_b5_dense_bias", 0.397, 0.276},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4_dense_bias", 0.646, 0.653},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_dense_bias", 0.947, 0.333},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4", 0.354, 0.3},
    {"mma_short_forward_hd64_vd64_r32_c32_w2_b8", 0.207, 0.158},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4", 0.603, 0.303},
    {"mma_short_forward_hd96_vd96_r64_c48_w4_b3", 0.63, 0.454},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4_options", 0.467, 0.322},
    {"mma_short_forward_hd64_vd64_r64_c32_w4_b4_options", 0.328, 0.32},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r32_c32_w2_s1_b8_dense", 0.177, 0.15},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r64_c64_w4_s1_b3_dense", 1.25, 0.386},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r128_c32_w4_b3_dense", 0.894, 0.617},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r32_c32_w2_s1_b6_dense", 0.49, 0.182},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r64_c32_w4_b3_dense", 0.915, 0.327},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r128_c32_w8_b2_dense", 1.63, 0.815},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd128_vd128_r32_c32_w2_s1_b4_dense", 0.823, 0.345},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd128_vd128_r64_c32_w4_b2_dense", 1.42, 0.646},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r64_c64_w4_s1_b3_dense_bias", 2.09, 0.483},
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
