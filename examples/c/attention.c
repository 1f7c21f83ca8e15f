/* Causal attention on the CPU, from C. docs/c-api.md says how to build it. */
#include <oneflash.h>
#include <stdio.h>

enum { kRows = 256, kHeads = 4, kDim = 64 };

typedef float Activations[kRows][kHeads][kDim];

static oneflash_tensor view(Activations data) {
  const oneflash_tensor tensor = {
      .data = data,
      .dtype = ONEFLASH_FLOAT32,
      .rank = 4,
      .shape = {1, kRows, kHeads, kDim},
      .stride = {kRows * kHeads * kDim, kHeads * kDim, kDim, 1},
  };
  return tensor;
}

int main(void) {
  /* Zero queries weigh every visible key alike, so row i of the result is the mean of 0 to i. */
  static Activations q;
  static Activations k;
  static Activations v;
  static Activations out;
  for (int row = 0; row < kRows; ++row) {
    for (int head = 0; head < kHeads; ++head) {
      for (int feature = 0; feature < kDim; ++feature) v[row][head][feature] = (float)row;
    }
  }

  const oneflash_attention call = {
      .struct_size = sizeof call,
      .flags = ONEFLASH_CAUSAL,
      .device = {.type = ONEFLASH_CPU},
      .q = view(q),
      .k = view(k),
      .v = view(v),
      .out = view(out),
  };
  if (oneflash_forward(&call) != ONEFLASH_OK) {
    fprintf(stderr, "oneflash: %s\n", oneflash_last_error());
    return 1;
  }

  const float last = out[kRows - 1][0][0];
  const float error = last - (kRows - 1) / 2.0F;
  printf("oneflash %s: the last row is %g, off by %g\n", oneflash_version(), last, error);
  return error * error < 1e-6F ? 0 : 1;
}
