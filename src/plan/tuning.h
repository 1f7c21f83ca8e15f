// Every constant of the cost model. All times are microseconds on an H100 SXM, in bfloat16. Other
// chips use them too, since only the order of the estimates matters.
//
// `make refit` measures the first two tables anew. It times every candidate plan of some hundreds
// of drawn calls from CUDA graphs, and fits the constants by least squares on the relative error.
// Hopper's backward has a second fit, to calls of under half a millisecond. kHopperLaunch and the
// partial results are adjusted to small calls timed on an H200. The wide kernels' are from their
// speeds, as are the short forwards' of 48 rows and those of d48 and key_bias. kSharedLinesMegabyte
// and the gather of 192 rows are estimates.
#pragma once

#include <string_view>

namespace oneflash::plan::tuning {

// X(name, microseconds)
#define OF_TIMES(X)                                                                          \
  X(kMemoryMegabyte, 0.351)     /* read from or written to memory by the tiled kernels */    \
  X(kDecodeMegabyte, 0.329)     /* the same for decode, which only streams */                \
  X(kRereadMegabyte, 0.00659)   /* that decode reads again, for each further tile of rows */ \
  X(kCachedMegabyte, 0.329)     /* the first two, for the first kCachedBytes of a call */    \
  X(kOddHeadMegabyte, 40.4)     /* by one multiprocessor, if heads end inside a sector */    \
  X(kSharedLinesMegabyte, 0.03) /* of a long cache in wide blocks, if heads share lines */   \
  X(kHopperLaunch, 4.8)         /* filling and draining a Hopper kernel's pipelines */       \
  X(kBlockwiseLaunch, 4.04)                                                                  \
  X(kDecodeLaunch, 1.2)                                                                      \
  X(kHelperLaunch, 0.857) /* any small kernel */                                             \
  X(kCombineLaunch, 3.9)                                                                     \
  X(kPartialMegabyte, 0.52)    /* of split-KV's results, written and combined */             \
  X(kGqaSplitMegabyte, 0.571)  /* of float32 dk and dv, written and added up */              \
  X(kAddedMegabyte, 0.301)     /* the same, where the parts add to one copy */               \
  X(kDqSumsMegabyte, 1.45)     /* of the fused backward's float32 dq, cleared and rounded */ \
  X(kExposedMegabyte, 0.212)   /* more, where no tile runs beside that */                    \
  X(kPackedSumsMegabyte, 0.31) /* more, in a packed batch with heads over 64 */              \
  X(kMissedMegabyte, 0.0545)   /* that this kernel streams from memory, and not from L2 */   \
  X(kFusedTail, 5.65)          /* rounding the last of it, after the last tile */            \
  X(kOwnDeltaTile, 1.36)       /* what computing delta adds to a tile of dq, at d128 */      \
  X(kBiasLinesMegascore, 145)  /* what a long bias adds in a kernel for short sequences */   \
  X(kListedTile, 1.5)          /* what finding it adds to a Hopper tile of a packed batch */ \
  X(kHopperGigaflop, 155)      /* these five stand in for a kernel without a row below */    \
  X(kBlockwiseGigaflop, 450)                                                                 \
  X(kFmaGigaflop, 6000) /* from the 22 TFLOP/s of simt's forward */                          \
  X(kTile, 1.91)                                                                             \
  X(kOptionsMegascore, 6.89) /* what dropout or a score mod adds, on one multiprocessor */

// On one multiprocessor: a step, which is one block of columns for one tile of rows, and what
// starting and finishing the tile adds. Names are the manifest's, without a 16-bit type. A kernel
// tagged "masks", "key_bias" or "ragged" has the times of its plain twin.
struct KernelTimes {
  std::string_view name;
  double step;
  double tile;
};

// clang-format off
inline constexpr KernelTimes kKernelTimes[] = {
    {"decode_hd64_vd64_c32_b2", 0.33, 2.27},
    {"decode_hd128_vd128_c16_b2", 0.286, 3.19},
    {"decode_hd64_vd64_c32_b2_options", 0.572, 3.54},
    {"decode_hd128_vd128_c16_b2_options", 0.572, 4.3},
    {"decode_hd256_vd256_c16_s128_b2_options", 0.494, 4.66},
    {"sm90_forward_hd32_vd32_skv1_r192_c128_s4_rs3", 1.09, 1.74},
    {"sm90_forward_hd48_vd48_skv1_r192_c128_s4_rs3", 1.17, 1.9},
    {"sm90_forward_hd64_vd64_skv1_r192_c128_s4_rs3", 1.31, 1.56},
    {"sm90_forward_hd48_vd48_skv1_r128_c128_s4_rs3_ro1", 1.03, 1.3},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s4_rs3_ro1", 1.04, 1.05},
    {"sm90_forward_hd80_vd80_skv1_r192_c96_s3_vs2_rs2", 1.19, 1.79},
    {"sm90_forward_hd96_vd96_skv1_r192_c96_s3_vs2_rs2", 1.12, 2.37},
    {"sm90_forward_hd80_vd80_skv1_r128_c128_s3_vs2_rs2_ro1", 1.2, 1.16},
    {"sm90_forward_hd96_vd96_skv1_r128_c128_s3_vs2_rs2_ro1", 1.13, 1.95},
    {"sm90_forward_hd128_vd128_skv1_r128_c128_s3_vs2_rs2", 1.35, 1.6},
    {"sm90_forward_hd128_vd128_skv1_r192_c80_s3_rs2", 1.18, 2.1},
    {"sm90_forward_hd256_vd256_skv1_r128_c80", 1.4, 3.3},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s4_rs2_options", 0.951, 2.84},
    {"sm90_forward_hd128_vd128_skv1_r128_c128_rs2_options", 1.32, 3.28},
    {"sm90_forward_hd128_vd128_skv1_r192_c80_s3_rs2_softcap", 1.75, 3},
    {"sm90_forward_hd64_vd64_skv1_r128_c128_s3_rs2_sb1_options", 1.91, 0.825},
    {"sm90_forward_hd128_vd128_skv1_r128_c64_s3_rs2_ro1_sb1_options", 0.982, 2.21},
    {"sm90_forward_hd256_vd256_skv1_r128_c64_s3_vs2_options", 1.45, 4.42},
    {"sm90_gather_hd64_vd64_skv1_r192_c128_s4_rs3", 1.5, 1.9},
    {"sm90_gather_hd64_vd64_skv1_r128_c128_s4_rs3_ro1", 1.2, 1.43},
    {"sm90_gather_hd128_vd128_skv1_r128_c128_s3", 1.63, 1.91},
    {"sm90_gather_hd256_vd256_skv1_r128_c64_s3_vs2", 1.55, 1.23},
    {"sm90_backward_hd48_vd48_dq1_r128_c128_s4_rs2_ro2", 0.845, 1.71},
    {"sm90_backward_hd64_vd64_dq1_r128_c128_s4_rs2_ro2", 1.23, 2.01},
    {"sm90_backward_hd48_vd48_dq1_r192_c96_s4_rs2", 0.74, 2.03},
    {"sm90_backward_hd64_vd64_dq1_r192_c96_s4_rs2", 1.31, 1.93},
    {"sm90_backward_hd80_vd80_dq1_r128_c128_s3_vs2", 1.15, 3.24},
    {"sm90_backward_hd96_vd96_dq1_r128_c128_s3_vs2", 1.56, 2.31},
    {"sm90_backward_hd128_vd128_dq1_r128_c128_s3_vs2", 2, 3.13},
    {"sm90_backward_hd256_vd256_dq1_r128_c64_vs1", 2.14, 3.23},
    {"sm90_backward_hd48_vd48_dk1_dv1_r128_r240_c128_s4_rs2_o1_p4", 1.8, 0.741},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_r240_c128_s4_rs2_o1_p4", 1.71, 0.322},
    {"sm90_backward_hd80_vd80_dk1_dv1_r128_r240_c64_s3_rs2", 1.23, 2.15},
    {"sm90_backward_hd96_vd96_dk1_dv1_r128_r240_c64_s3_rs2", 1.27, 2.32},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_rs2", 1.36, 0.955},
    {"sm90_backward_hd256_vd256_dk1_dv1_r128_r240_c64_p1", 1.45, 2.2},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_o1", 1.1, 2},
    {"sm90_backward_hd64_vd64_dq1_r128_c64_s4_rs2_options", 0.478, 3.27},
    {"sm90_backward_hd128_vd128_dq1_r128_c64_s3_rs2_options", 0.87, 4},
    {"sm90_backward_hd64_vd64_dq1_r128_c64_s4_rs2_sb1_options", 0.878, 1.11},
    {"sm90_backward_hd128_vd128_dq1_r128_c64_s3_sb1_options", 1.37, 2.23},
    {"sm90_backward_hd256_vd256_dq1_r128_c32_s3_options", 1.02, 2.3},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_options", 1.25, 2.81},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_rs2_p4_options", 1.38, 2.95},
    {"sm90_backward_hd64_vd64_dk1_dv1_r128_c64_s4_rs2_sb1_options", 1.89, 1.17},
    {"sm90_backward_hd128_vd128_dk1_dv1_r128_r240_c64_s3_p4_sb1_options", 1.92, 2.25},
    {"sm90_backward_hd256_vd256_dk1_r128_c32_s3_options", 1.02, 2},
    {"sm90_backward_hd256_vd256_dv1_r128_c64_s3_vs2_options", 2.72, 2.02},
    {"sm90_fused_hd48_vd48_dk1_dv1_r128_r240_adq1_c128_s3_vs2_p2_ro1", 1.8, 1.79},
    {"sm90_fused_hd64_vd64_dk1_dv1_r128_r240_adq1_c128_s3_vs2_p2", 2.02, 2.07},
    {"sm90_fused_hd80_vd80_dk1_dv1_r128_r240_adq1_c64_s3_ro2", 1.38, 4.5},
    {"sm90_fused_hd96_vd96_dk1_dv1_r128_r240_adq1_c64_s3_ro1", 1.5, 4.37},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3", 1.73, 2.12},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3_p2_options", 1.51, 1.65},
    {"sm90_fused_hd128_vd128_dk1_dv1_r128_r240_adq1_c64_s3_p2_softcap", 1.73, 1.57},
    {"wgmma_wide_forward_hd512_vd512_r64_w12_c64_skv1", 1.7, 4},
    {"wgmma_wide_forward_hd576_vd512_r64_w12_c64_skv1", 1.7, 4},
    {"mma_short_forward_hd32_vd32_r16_c16_w1_b24_dense", 0.046, 0.0884},
    {"mma_short_forward_hd32_vd32_r32_c32_w2_b12_dense", 0.111, 0.167},
    {"mma_short_forward_hd32_vd32_r48_c48_w3_b7_dense", 0.228, 0.167},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b5_dense", 0.313, 0.378},
    {"mma_short_forward_hd64_vd64_r16_c16_w1_b20_dense", 0.0621, 0.117},
    {"mma_short_forward_hd64_vd64_r32_c32_w2_b10_dense", 0.167, 0.192},
    {"mma_short_forward_hd64_vd64_r48_c48_w3_b5_dense", 0.41, 0.28},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_dense", 0.519, 0.338},
    {"mma_short_forward_hd64_vd64_r80_c80_w5_b3_dense", 0.838, 0.7},
    {"mma_short_forward_hd64_vd64_r48_c96_w3_b5_dense", 0.58, 0.42},
    {"mma_short_forward_hd96_vd96_r16_c16_w1_b16_dense", 0.0992, 0.164},
    {"mma_short_forward_hd96_vd96_r32_c32_w2_b8_dense", 0.255, 0.165},
    {"mma_short_forward_hd96_vd96_r64_c64_w4_b3_dense", 0.818, 0.294},
    {"mma_short_forward_hd128_vd128_r16_c16_w1_b12_dense", 0.111, 0.154},
    {"mma_short_forward_hd128_vd128_r64_c48_w4_b3_dense", 0.645, 1.08},
    {"mma_short_forward_hd32_vd32_r48_c48_w3_b5_dense_bias", 0.545, 0.145},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4_dense_bias", 0.653, 0.78},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_dense_bias", 1.08, 0.395},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4", 0.354, 0.3},
    {"mma_short_forward_hd64_vd64_r32_c32_w2_b8", 0.244, 0.144},
    {"mma_short_forward_hd64_vd64_r64_c64_w4_b4_l1", 0.611, 0.338},
    {"mma_short_forward_hd96_vd96_r64_c48_w4_b3", 0.666, 0.472},
    {"mma_short_forward_hd32_vd32_r64_c64_w4_b4_options", 0.613, 0.349},
    {"mma_short_forward_hd64_vd64_r64_c32_w4_b4_options", 0.379, 0.495},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r32_c32_w2_s1_b8_dense", 0.177, 0.15},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r64_c64_w4_s1_b3_dense", 1.23, 0.384},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r128_c32_w4_b3_dense", 0.91, 0.583},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r32_c32_w2_s1_b6_dense", 0.503, 0.184},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r64_c32_w4_b3_dense", 0.977, 0.29},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r128_c32_w8_b2_l1_dense", 1.57, 1.01},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd128_vd128_r32_c32_w2_s1_b4_dense", 0.884, 0.355},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd128_vd128_r64_c32_w4_b2_dense", 1.53, 0.67},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd32_vd32_r64_c64_w4_s1_b3_dense_bias", 2.42, 0.499},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r64_c32_w4_b3", 0.649, 0.3},
    {"mma_short_backward_dk1_dv1_adq1_odq1_hd64_vd64_r64_c64_w4_s1_b2_options", 1.3, 0.3},
};
// clang-format on

// The rest are not fitted. Each was found by timing both sides of it.

// What stays in L2 from the kernel that made a call's inputs: half of the H100's.
inline constexpr double kCachedBytes = 24e6;
// From this time on, the launch that clears a counter is under 1% of an evenly tiled forward.
inline constexpr double kLeastTimeToClaimEvenTiles = 150;
// And from this on, claiming uneven tiles gains more than that launch costs.
inline constexpr double kLeastTimeToClaim = 60;
// A Hopper tile that streams no more rows than this is limited by memory.
inline constexpr int kLongestShortStream = 256;
// The tiles of one sequence read its keys at about the same time if they fill no more rounds.
inline constexpr int kMostRoundsInStep = 2;
// From so many tiles for each multiprocessor, the fused backward gains more from leaving more of L2
// to the sums of dq than it loses by a worse order of tiles.
inline constexpr int kLeastRoundsToShrinkSections = 12;
// And from so many, more from runs of four tiles than it loses by them.
inline constexpr int kLeastRoundsForRuns = 3;
// kSharedLinesMegabyte counts only past so many keys.
inline constexpr int kMostKeysToIgnoreSharedLines = 3072;
// While the device chooses splits, so many thread blocks ask L2 for so much of the cache. More of
// either delays the attention kernel.
inline constexpr int kBlocksToPrefetch = 32;
inline constexpr int kBytesToPrefetch = 9'000'000;
// Below so many keys, decode's combine costs more than splitting saves.
inline constexpr int kLeastKeysToSplit = 384;

}  // namespace oneflash::plan::tuning
