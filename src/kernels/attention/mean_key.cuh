// How kernels turn dS K into dS (K - mean); see core/mean_key.h. Most take the sums of dS's rows,
// and subtract their products with the mean at the end.
#pragma once

#include "kernels/tile/fragment.cuh"

namespace oneflash::attention {

OF_DEVICE const uint16_t* mean_key_of(const Problem& problem, int32_t batch, int32_t kv_head) {
  return problem.grad.mean_keys.at<const uint16_t>(batch, 0, kv_head);
}

// Whether there is one that is not zero. The whole warp takes part.
OF_DEVICE bool has_mean_key(const Problem& problem, int32_t batch, int32_t kv_head) {
  if (!problem.subtracts_mean_key) return false;
  const auto* fours = reinterpret_cast<const uint64_t*>(mean_key_of(problem, batch, kv_head));
  bool found = false;
  OF_NO_UNROLL
  for (int32_t four = tile::lane(); 4 * four < problem.head_dim; four += 32) {
    found |= fours[four] != 0;
  }
  return ptx::any(found);
}

// The next two add up dS as it is packed for its GEMM. Each addition rounds as that packing did.

// Where rows are queries: adds to the lane's parts of its two.
template <DType kType, int kSteps>
OF_DEVICE void add_along_rows(float (&sums)[2], const uint32_t (&ds)[kSteps][4]) {
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    uint32_t pairs[kSteps];
    OF_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      pairs[step] = tile::add_pairs<kType>(ds[step][half], ds[step][half + 2]);
    }
    OF_UNROLL
    for (int step = 0; step < kSteps; step += 2) {
      const uint32_t pair = tile::add_pairs<kType>(pairs[step], pairs[step + 1]);
      sums[half] += tile::unpack_pair<kType>(pair, 0) + tile::unpack_pair<kType>(pair, 1);
    }
  }
}

// Where rows are keys: the warp's sums for the 64 queries from step `first`. A lane gets the pair
// with its own number.
template <DType kType, int kSteps>
OF_DEVICE uint32_t add_down_columns(const uint32_t (&ds)[kSteps][4], int first) {
  uint32_t pairs[8];
  OF_UNROLL
  for (int n = 0; n < 8; ++n) {
    pairs[n] =
        tile::add_pairs<kType>(ds[first + n / 2][n % 2 * 2], ds[first + n / 2][n % 2 * 2 + 1]);
  }
  OF_UNROLL
  for (int left = 4; left > 0; left /= 2) {
    OF_UNROLL
    for (int n = 0; n < left; ++n) {
      tile::transpose_pair(pairs[n], pairs[n + left], 4 * left);
      pairs[n] = tile::add_pairs<kType>(pairs[n], pairs[n + left]);
    }
  }
  return pairs[0];
}

// Takes the lane's parts of its rows' sums of dS. Value n of each row lies in column
// `column_of(n)`.
template <int kSize, typename ColumnOf>
OF_DEVICE void subtract_mean_key(float (&dq)[kSize], const float (&ds_sums)[2],
                                 const uint16_t* mean, DType dtype, int32_t columns,
                                 ColumnOf column_of) {
  const float sums[2] = {tile::quad_sum(ds_sums[0]), tile::quad_sum(ds_sums[1])};
  OF_UNROLL
  for (int n = 0; n < kSize / 2; n += 2) {
    const uint32_t pair =
        column_of(n) < columns ? *reinterpret_cast<const uint32_t*>(mean + column_of(n)) : 0;
    OF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t bits = i % 2 == 0 ? pair : pair >> 16;
      dq[2 * n + i] -= sums[tile::half_of(i)] * tile::value_of_bits(bits, dtype);
    }
  }
}

}  // namespace oneflash::attention
