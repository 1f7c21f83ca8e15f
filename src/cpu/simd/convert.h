// Moves rows between the caller's element types and floats.
#pragma once

#include "cpu/simd/vector.h"

namespace oneflash::cpu::ONEFLASH_ISA {

using Shorts = uint16_t __attribute__((vector_size(2 * kWidth)));
using Bytes = uint8_t __attribute__((vector_size(kWidth)));

// GCC makes several instructions of the plain conversions.
OF_PORTABLE Words extend(Shorts values) {
#if defined(__AVX512F__)
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, bits_as<__m256i>(values)));
#elif defined(__AVX2__)
  return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(values)));
#elif defined(__x86_64__)
  return bits_as<Words>(_mm_unpacklo_epi16(_mm_cvtsi64_si128(bits_as<int64_t>(values)), __m128i{}));
#elif defined(__aarch64__)
  return vmovl_u16(values);
#else
  return __builtin_convertvector(values, Words);
#endif
}

OF_PORTABLE Words extend(Bytes values) {
#if defined(__AVX512F__)
  return bits_as<Words>(_mm512_maskz_cvtepu8_epi32(0xFFFF, bits_as<__m128i>(values)));
#elif defined(__AVX2__)
  return bits_as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(values))));
#else
  return __builtin_convertvector(values, Words);
#endif
}

// The bits of `bits` above the lowest `dropped`, rounded to nearest even.
OF_PORTABLE Words round_off(Words bits, uint32_t dropped) {
  return (bits + ((1U << (dropped - 1)) - 1) + (bits >> dropped & 1U)) >> dropped;
}

// A float with fewer exponent bits than float32. Larger values are stored as the code kOverflow.
template <uint32_t kExponent, uint32_t kMantissa, uint32_t kOverflow>
struct SmallFloat {
  static constexpr uint32_t kSign = 1U << (kExponent + kMantissa);
  static constexpr uint32_t kSignShift = 31 - kExponent - kMantissa;
  static constexpr uint32_t kBias = (1U << (kExponent - 1)) - 1;
  static constexpr uint32_t kRebias = (127 - kBias) << 23U;
  static constexpr float kLeast = 1.0F / (1U << (kBias - 1 + kMantissa));

  // Codes from `first_special` are infinite or NaN.
  OF_PORTABLE static Floats widen(Words code, uint32_t first_special) {
    const Words size = code & (kSign - 1);
    const Words shifted = size << (23 - kMantissa);
    const Floats subnormal = __builtin_convertvector(bits_as<Ints>(size), Floats) * kLeast;
    Words bits = size < (1U << kMantissa) ? bits_as<Words>(subnormal) : shifted + kRebias;
    bits = size >= first_special ? shifted | 0x7F800000U : bits;
    return bits_as<Floats>(bits | (code & kSign) << kSignShift);
  }

  OF_PORTABLE static Words narrow(Floats value) {
    const Floats size = magnitude(value);
    const Floats rounder = splat(kLeast * 0x1p23F);  // its last bit is worth kLeast
    const Words subnormal = bits_as<Words>(size + rounder) - bits_as<Words>(rounder);
    const Words normal = round_off(bits_as<Words>(size) - kRebias, 23 - kMantissa);
    Words code = size < kLeast * (1U << kMantissa) ? subnormal : normal;
    code = code > kOverflow ? Words{} + kOverflow : code;
    code = size <= kInfinity ? code : Words{} + (kSign - 1);
    return code | (bits_as<Words>(value) >> kSignShift & kSign);
  }
};

// Each element type converts a vector's worth, `Packed`.
struct Float32 {
  using Stored = uint32_t;
  using Packed = Floats;
  OF_PORTABLE static Floats widen(Packed values) { return values; }
  OF_PORTABLE static Packed narrow(Floats values) { return values; }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Packed = Shorts;
  OF_PORTABLE static Floats widen(Packed values) { return bits_as<Floats>(extend(values) << 16U); }
  OF_PORTABLE static Packed narrow(Floats values) {
    const Words rounded = round_off(bits_as<Words>(values), 16);
    return __builtin_convertvector(magnitude(values) <= kInfinity ? rounded : Words{} + 0x7FC0U,
                                   Shorts);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Packed = Shorts;
#if defined(__AVX512F__)
  OF_PORTABLE static Floats widen(Packed values) {
    return _mm512_maskz_cvtph_ps(0xFFFF, bits_as<__m256i>(values));
  }
  OF_PORTABLE static Packed narrow(Floats values) {
    return bits_as<Packed>(_mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__F16C__) && defined(__AVX2__)
  OF_PORTABLE static Floats widen(Packed values) {
    return _mm256_cvtph_ps(bits_as<__m128i>(values));
  }
  OF_PORTABLE static Packed narrow(Floats values) {
    return bits_as<Packed>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__aarch64__)
  OF_PORTABLE static Floats widen(Packed values) {
    return vcvt_f32_f16(vreinterpret_f16_u16(values));
  }
  OF_PORTABLE static Packed narrow(Floats values) {
    return vreinterpret_u16_f16(vcvt_f16_f32(values));
  }
#else
  static constexpr uint32_t kInfinite = 0x7C00;
  using Format = SmallFloat<5, 10, kInfinite>;
  OF_PORTABLE static Floats widen(Packed values) {
    return Format::widen(extend(values), kInfinite);
  }
  OF_PORTABLE static Packed narrow(Floats values) {
    return __builtin_convertvector(Format::narrow(values), Packed);
  }
#endif
};

// E4M3 has no infinity: it saturates at 448.
struct Float8 {
  using Stored = uint8_t;
  using Packed = Bytes;
  using Format = SmallFloat<4, 3, 0x7E>;
  OF_PORTABLE static Floats widen(Packed values) { return Format::widen(extend(values), 0x7F); }
  OF_PORTABLE static Packed narrow(Floats values) {
    return __builtin_convertvector(Format::narrow(values), Packed);
  }
};

struct Boolean {
  using Stored = uint8_t;
  using Packed = Bytes;
  OF_PORTABLE static Floats widen(Packed values) {
    return __builtin_convertvector(bits_as<Ints>(extend(values)), Floats);
  }
};

// Calls `body` with the struct above for a floating-point type.
template <typename Body>
OF_PORTABLE void with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::kF32) return body(Float32{});
  if (dtype == DType::kBF16) return body(BFloat16{});
  if (dtype == DType::kF16) return body(Float16{});
  body(Float8{});
}

template <typename Type>
OF_PORTABLE Floats load_as(const void* row, int32_t column) {
  return Type::widen(
      load<typename Type::Packed>(static_cast<const typename Type::Stored*>(row) + column));
}

template <typename Type>
void widen_rows(const Rows rows, const Matrix result) {
  using Stored = typename Type::Stored;
  constexpr int32_t kRowsAhead = 8;  // rows may lie too far apart for the hardware to foresee
  const int32_t whole = rows.column_stride == 1 ? rows.columns / kWidth * kWidth : 0;
  const int32_t padded = round_up(rows.columns, kGranule);
  for (int32_t row = 0; row < rows.count; ++row) {
    if (row + kRowsAhead < rows.count) {
      prefetch(rows.starts[row + kRowsAhead], 0, whole * int32_t{sizeof(Stored)});
    }
    const auto* source = static_cast<const Stored*>(rows.starts[row]);
    const int64_t stride = rows.starts[row] == kZeroRow ? 0 : rows.column_stride;
    float* destination = result.row(row);
    int32_t column = 0;
    for (; column < whole; column += kWidth) {
      store(destination + column, load_as<Type>(source, column));
    }
    for (; column < padded; column += kWidth) {
      Stored gathered[kWidth] = {};
      for (int32_t lane = 0; lane < min_of(kWidth, rows.columns - column); ++lane) {
        std::memcpy(&gathered[lane], source + (column + lane) * stride, sizeof(Stored));
      }
      store(destination + column, load_as<Type>(gathered, 0));
    }
  }
}

template <typename Type>
void narrow_rows(const Matrix matrix, const Rows rows) {
  using Stored = typename Type::Stored;
  const int32_t whole = rows.column_stride == 1 ? rows.columns / kWidth * kWidth : 0;
  for (int32_t row = 0; row < rows.count; ++row) {
    auto* destination = static_cast<Stored*>(const_cast<void*>(rows.starts[row]));
    const float* source = matrix.row(row);
    int32_t column = 0;
    for (; column < whole; column += kWidth) {
      store(destination + column, Type::narrow(load(source + column)));
    }
    for (; column < rows.columns; column += kWidth) {
      Stored scattered[kWidth];
      store(scattered, Type::narrow(load(source + column)));
      for (int32_t lane = 0; lane < min_of(kWidth, rows.columns - column); ++lane) {
        std::memcpy(destination + (column + lane) * rows.column_stride, &scattered[lane],
                    sizeof(Stored));
      }
    }
  }
}

inline void widen(const Rows& rows, const Matrix& result) {
  if (rows.dtype == DType::kBool) return widen_rows<Boolean>(rows, result);
  with_float_type(rows.dtype, [&]<typename Type>(Type) { widen_rows<Type>(rows, result); });
}

inline void narrow(const Matrix& matrix, const Rows& rows) {
  with_float_type(rows.dtype, [&]<typename Type>(Type) { narrow_rows<Type>(matrix, rows); });
}

inline void transpose(const Matrix& matrix, const Matrix& result) {
  const Matrix from = matrix;
  const Matrix to = result;
  for (int32_t row = 0; row < from.rows; row += kWidth) {
    for (int32_t column = 0; column < from.columns; column += kWidth) {
      Floats square[kWidth];
      OF_UNROLL
      for (int i = 0; i < kWidth; ++i) square[i] = load(from.row(row + i) + column);
      transpose_square(square);
      OF_UNROLL
      for (int i = 0; i < kWidth; ++i) store(to.row(column + i) + row, square[i]);
    }
  }
}

}  // namespace oneflash::cpu::ONEFLASH_ISA
