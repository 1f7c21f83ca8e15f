// The table of one instruction set. The build compiles this file once for each.
#include "cpu/simd/convert.h"
#include "cpu/simd/elementwise.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/stream.h"

namespace oneflash::cpu::ONEFLASH_ISA {

constexpr Multiplier kFloat32{1, FloatWords::pack_across, FloatWords::pack_down,
                              multiply<FloatWords>};
#ifdef __AVX512BF16__
constexpr Multiplier kBFloat16{2, PairWords::pack_across, PairWords::pack_down,
                               multiply<PairWords>};
#else
constexpr Multiplier kBFloat16 = kFloat32;
#endif

extern constinit const Kernels kKernels{
    .float32 = kFloat32,
    .bfloat16 = kBFloat16,
    .widen = widen,
    .narrow = narrow,
    .transpose = transpose,
    .add = add,
    .scale = scale,
    .scale_rows = scale_rows,
    .softcap = softcap,
    .alibi = alibi,
    .hide_outside_window = hide_outside_window,
    .hide_where_zero = hide_where_zero,
    .draw_dropout = draw_dropout,
    .softmax_step = softmax_step,
    .probabilities = probabilities,
    .softmax_gradient = softmax_gradient,
    .add_lane_products = add_lane_products,
    .dot_rows = dot_rows,
    .stream_keys = stream_keys,
    .stream_values = stream_values,
};

}  // namespace oneflash::cpu::ONEFLASH_ISA
