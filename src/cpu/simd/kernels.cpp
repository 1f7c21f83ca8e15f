// The table of one instruction set. The build compiles this file once for each.
#include "cpu/simd/convert.h"
#include "cpu/simd/elementwise.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/stream.h"

#ifdef ONEFLASH_AMX_UNIT
#include "cpu/simd/amx.h"
#endif

namespace oneflash::cpu::ONEFLASH_ISA {

template <typename Format>
constexpr Multiplier vector_multiplier(int32_t values_in_word) {
  return {values_in_word,
          Format::pack_across,
          Format::pack_down,
          Format::pack_down,
          multiply<VectorProducts<Format>>,
          multiply_and_weigh<VectorProducts<Format>>};
}

constexpr Multiplier kFloat32 = vector_multiplier<FloatWords>(1);
#if defined(ONEFLASH_AMX_UNIT)
using Amx = AmxProducts<ONEFLASH_AMX_UNIT>;
constexpr Multiplier kBFloat16{.values_in_word = 2,
                               .pack_across = PairWords::pack_across,
                               .pack_down = PairWords::pack_down,
                               .pack_transposed = Amx::pack_transposed,
                               .multiply = multiply<Amx>,
                               .multiply_and_weigh = multiply_and_weigh<Amx>,
                               .enter = ONEFLASH_AMX_UNIT::configure,
                               .leave = ONEFLASH_AMX_UNIT::release};
#elif defined(__AVX512BF16__)
constexpr Multiplier kBFloat16 = vector_multiplier<PairWords>(2);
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
