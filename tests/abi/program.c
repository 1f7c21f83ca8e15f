/* A program from the time of release 0.1. The header beside it is that release's, and neither may
 * ever be edited: together they must keep working with every later library. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "oneflash.h"

static oneflash_tensor two_rows(float* data) {
  const oneflash_tensor tensor = {data, ONEFLASH_FLOAT32, 4, {1, 2, 1, 1}, {2, 1, 1, 1}};
  return tensor;
}

static int expect(const char* what, int holds) {
  if (!holds) printf("wrong: %s (last error: %s)\n", what, oneflash_last_error());
  return !holds;
}

static int near(float value, float expected) { return fabsf(value - expected) < 1e-5F; }

int main(void) {
  /* The second query weighs the two keys 1 : 3. */
  float q[] = {5, 1}, k[] = {0, 1.0986123F}, v[] = {4, 8}, dout[] = {1, 1};
  float out[2], lse[2], dq[2], dk[2], dv[2];
  const oneflash_tensor statistics = {lse, ONEFLASH_FLOAT32, 3, {1, 1, 2}, {2, 2, 1}};
  oneflash_plan plan = {sizeof plan, 0, 0};
  oneflash_attention call;
  int failures = 0;

  memset(&call, 0, sizeof call);
  call.struct_size = sizeof call;
  call.flags = ONEFLASH_CAUSAL;
  call.q = two_rows(q);
  call.k = two_rows(k);
  call.v = two_rows(v);
  call.out = two_rows(out);
  call.lse = statistics;
  failures += expect("plan", oneflash_get_plan(&call, ONEFLASH_FORWARD, &plan) == ONEFLASH_OK);
  failures += expect("back end", plan.backend == ONEFLASH_BACKEND_CPU);
  failures += expect("forward", oneflash_forward(&call) == ONEFLASH_OK);
  failures += expect("out", near(out[0], 4) && near(out[1], 7) && near(lse[1], 1.3862944F));

  call.dout = two_rows(dout);
  call.dq = two_rows(dq);
  call.dk = two_rows(dk);
  call.dv = two_rows(dv);
  failures += expect("backward", oneflash_backward(&call) == ONEFLASH_OK);
  failures += expect("gradients", near(dv[0], 1.25F) && near(dk[1], 0.75F) && near(dq[0], 0));

  call.dropout = 1;
  failures += expect("refusal", oneflash_forward(&call) == ONEFLASH_INVALID_ARGUMENT);
  failures += expect("text", *oneflash_version() != 0 && *oneflash_describe(0) == '{');
  return failures;
}
