/* Enough independent multiply-adds to fill a core's pipelines. `oneflash bench` compiles it. */
#if defined(__AVX512F__)
enum { kLanes = 16, kChains = 16 };
#elif defined(__AVX__)
enum { kLanes = 8, kChains = 12 };
#elif defined(__aarch64__)
enum { kLanes = 4, kChains = 24 };
#else
enum { kLanes = 4, kChains = 12 };
#endif

typedef float Vector __attribute__((vector_size(kLanes * sizeof(float))));

/* Returns the number of operations done. */
double multiply_and_add(int rounds) {
  volatile float opaque = 0.5F; /* keeps the compiler from folding or dropping the loop */
  const Vector factor = (Vector){0} + opaque;
  Vector sums[kChains];
#pragma GCC unroll 24
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = factor * opaque;
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = sums[chain] * factor + factor;
  }
#pragma GCC unroll 24
  for (int chain = 1; chain < kChains; ++chain) sums[0] += sums[chain];
  for (int lane = 0; lane < kLanes; ++lane) opaque = sums[0][lane];
  return 2.0 * kLanes * kChains * rounds;
}
