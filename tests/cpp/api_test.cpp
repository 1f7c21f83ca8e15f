// What the C ABI accepts and refuses.
#include <climits>
#include <thread>

#include "api/normalise.h"
#include "arrays.h"
#include "core/error.h"

namespace oneflash::testing {
namespace {

class Api : public ::testing::Test {
 protected:
  // Checks the message, and that `out` was left alone.
  void expect_refusal(oneflash_status status, const std::string& words,
                      oneflash_pass pass = ONEFLASH_FORWARD) {
    EXPECT_EQ(pass == ONEFLASH_FORWARD ? oneflash_forward(&call_) : oneflash_backward(&call_),
              status)
        << words;
    EXPECT_NE(std::string(oneflash_last_error()).find(words), std::string::npos)
        << oneflash_last_error() << "\nlacks: " << words;
    EXPECT_TRUE(std::isnan(get(original_.out, {0, 0, 0, 0})));
    call_ = original_;
  }

  void expect_invalid(const std::string& words, oneflash_pass pass = ONEFLASH_FORWARD) {
    expect_refusal(ONEFLASH_INVALID_ARGUMENT, words, pass);
  }

  void expect_bad_index(const std::string& words) { expect_refusal(ONEFLASH_INVALID_INDEX, words); }

  Problem normalised() const { return api::normalise(call_, ONEFLASH_FORWARD); }

  void pack_queries(const std::vector<int32_t>& offsets) {
    call_.q = arrays_.random(ONEFLASH_FLOAT32, {6, 4, 16});
    call_.out = arrays_.blank(ONEFLASH_FLOAT32, {6, 4, 8});
    call_.lse = {};
    call_.cu_seqlens_q = arrays_.ints(offsets);
  }

  void append_one(const std::vector<int32_t>& lengths) {
    call_.k_new = arrays_.random(ONEFLASH_FLOAT32, {2, 1, 2, 16});
    call_.v_new = arrays_.random(ONEFLASH_FLOAT32, {2, 1, 2, 8});
    call_.seqused_k = arrays_.ints(lengths);
  }

  Setting any_backend_{"ONEFLASH_BACKEND", ""};
  Arrays arrays_;
  const oneflash_attention original_ = dense_call(arrays_);
  oneflash_attention call_ = original_;
};

TEST_F(Api, AnOlderStructIsExtendedWithZeros) {
  call_.struct_size = offsetof(oneflash_attention, cu_seqlens_q);
  std::memset(&call_.cu_seqlens_q, 0xFF, sizeof call_.cu_seqlens_q);
  EXPECT_EQ(oneflash_forward(&call_), ONEFLASH_OK) << oneflash_last_error();
}

TEST_F(Api, ANewerStructMayNotUseItsNewFields) {
  struct {
    oneflash_attention call;
    uint64_t later;
  } newer{call_, 0};
  newer.call.struct_size = sizeof newer;
  EXPECT_EQ(oneflash_forward(&newer.call), ONEFLASH_OK);
  newer.later = 1;
  EXPECT_EQ(oneflash_forward(&newer.call), ONEFLASH_UNSUPPORTED);
}

TEST_F(Api, APlanIsWrittenOnlyAsFarAsItsSize) {
  oneflash_plan plan{offsetof(oneflash_plan, workspace_bytes), 0, 7};
  ASSERT_EQ(oneflash_get_plan(&call_, ONEFLASH_BACKWARD, &plan), ONEFLASH_OK);
  EXPECT_EQ(plan.backend, ONEFLASH_BACKEND_CPU);
  EXPECT_EQ(plan.workspace_bytes, 7);
  EXPECT_EQ(oneflash_get_plan(&call_, 2, &plan), ONEFLASH_INVALID_ARGUMENT);
  EXPECT_EQ(oneflash_get_plan(&call_, 0, nullptr), ONEFLASH_INVALID_ARGUMENT);
}

TEST_F(Api, EachThreadHasItsOwnError) {
  ASSERT_EQ(oneflash_forward(nullptr), ONEFLASH_INVALID_ARGUMENT);
  std::thread([] { EXPECT_STREQ(oneflash_last_error(), ""); }).join();
  EXPECT_STREQ(oneflash_last_error(), "call is null; it must point to a struct");
}

TEST_F(Api, AnErrorsPartsNameTheArgument) {
  call_.chunk = -1;
  expect_invalid("chunk is -1");
  EXPECT_NE(std::string(oneflash_last_error_parts()).find(R"("argument": "chunk")"),
            std::string::npos)
      << oneflash_last_error_parts();
}

TEST_F(Api, ThePlanIsReportedOnceBeforeAnyWork) {
  struct Seen {
    const oneflash_tensor& out;
    std::vector<std::string> plans;
  } seen{call_.out, {}};
  call_.user = &seen;
  call_.report_plan = [](void* user, const char* json) {
    EXPECT_TRUE(std::isnan(get(static_cast<Seen*>(user)->out, {0, 0, 0, 0})));
    static_cast<Seen*>(user)->plans.emplace_back(json);
  };
  ASSERT_EQ(oneflash_forward(&call_), ONEFLASH_OK);
  ASSERT_EQ(seen.plans.size(), 1);
  EXPECT_NE(seen.plans[0].find(R"("backend": "cpu")"), std::string::npos) << seen.plans[0];
}

TEST_F(Api, ALongCallEndsWhenItIsInterrupted) {
  call_ = dense_call(arrays_, {1, 40000, 40000, 2, 2, 16, 16});
  call_.is_interrupted = [](void*) { return 1; };
  EXPECT_EQ(oneflash_forward(&call_), ONEFLASH_INTERRUPTED);
}

TEST_F(Api, RefusesBadScalars) {
  call_.struct_size = 0;
  expect_invalid("struct_size is 0");
  call_.flags = 1U << 20U;
  expect_invalid("flags is 1048576");
  call_.device.type = 2;
  expect_invalid("device.type is 2");
  call_.device.index = -1;
  expect_invalid("device.index is -1");
  for (const double scale : {double{NAN}, double{INFINITY}, 1e39}) {
    call_.flags = ONEFLASH_SCALE;
    call_.scale = scale;
    expect_invalid("scale is ");
  }
  for (const double softcap : {double{NAN}, -1.0, 1e-50}) {
    call_.softcap = softcap;
    expect_invalid("softcap is ");
  }
  for (const double dropout : {double{NAN}, -0.1, 1.0}) {
    call_.dropout = dropout;
    expect_invalid("dropout is ");
  }
  call_.dropout = 0.5;
  expect_invalid("rng_state is missing");
  call_.chunk = -1;
  expect_invalid("chunk is -1");
  call_.num_splits = -1;
  expect_invalid("num_splits is -1");
}

TEST_F(Api, RefusesBadTensors) {
  call_.k.dtype = ONEFLASH_FLOAT16;
  expect_refusal(ONEFLASH_INVALID_DTYPE, "k has dtype float16; it must be float32 or float8_e4m3");
  call_.q.dtype = 99;
  expect_refusal(ONEFLASH_INVALID_DTYPE, "q has dtype 99");
  call_.q.rank = 7;
  expect_invalid("q has 7 axes; it must have 4: (batch, rows, heads, head dim)");
  call_.v.shape[1] = 7;
  expect_invalid("rows is 7 and must be 8");
  call_.k.shape[2] = 3;
  expect_invalid("k has 3 heads; that must divide the 4 heads of q");
  call_.out.stride[1] = 0;
  expect_invalid("must not overlap");
  call_.out.stride[1] = 1;
  expect_invalid("must not overlap");
  call_.k.data = nullptr;
  expect_invalid("k has elements, but its data pointer is null");
  call_.q.data = static_cast<char*>(call_.q.data) + 2;
  expect_invalid("q starts 2 bytes past a multiple of 4");
  call_.k.stride[0] = INT64_MIN;
  expect_invalid("the limit is 2^40");
  call_.bias = arrays_.random(ONEFLASH_FLOAT32, {1, 1, 3, 9});
  expect_invalid("keys is 9 and must be 1 or 8");
}

TEST_F(Api, RefusesOptionsThatDoNotGoTogether) {
  append_one({1, 1});
  call_.seqused_k = {};
  expect_invalid("k_new is given, so seqused_k must be too");
  append_one({1, 1});
  call_.k.stride[0] = 0;
  expect_invalid("must not overlap");
  call_.mask = arrays_.random(ONEFLASH_BOOL, {1, 1, 3, 8});
  call_.mask_tiles = arrays_.ints({1}, {1, 1, 1, 1});
  expect_invalid("mask and mask_tiles are both given");
  call_.qv = call_.dout;
  expect_invalid("qv is given, but only the forward pass takes it", ONEFLASH_BACKWARD);
  call_.lse = {};
  expect_invalid("lse is missing", ONEFLASH_BACKWARD);
  call_.dsinks = arrays_.blank(ONEFLASH_FLOAT32, {4});
  expect_invalid("dsinks is given, so sinks must be too", ONEFLASH_BACKWARD);
}

TEST_F(Api, TakesEachLimitAndRefusesOneMore) {
  constexpr int64_t kLimits[] = {INT32_MAX - 1, 1 << 30, 65535, 1024};
  for (int axis = 0; axis < 4; ++axis) {
    for (const int64_t excess : {0, 1}) {
      oneflash_tensor tensor{call_.q.data, ONEFLASH_FLOAT32, 4, {1, 1, 1, 1}, {1, 1, 1, 1}};
      tensor.shape[axis] = kLimits[axis] + excess;
      const oneflash_attention call{
          .struct_size = sizeof call, .q = tensor, .k = tensor, .v = tensor, .out = tensor};
      oneflash_plan plan{sizeof plan};
      EXPECT_EQ(oneflash_get_plan(&call, ONEFLASH_FORWARD, &plan),
                excess == 0 ? ONEFLASH_OK : ONEFLASH_INVALID_ARGUMENT)
          << axis;
    }
  }
  call_.k.stride[0] = (int64_t{1} << 40) - call_.k.stride[0];
  EXPECT_NO_THROW(normalised());
  call_.k.stride[0] += 1;
  EXPECT_THROW(normalised(), Error);
}

TEST_F(Api, RefusesRepeatedElementsWhoseCopyCouldNotBeSized) {
  call_.cache_batch_idx = arrays_.ints({0, 0});
  call_.k = {call_.k.data, ONEFLASH_FLOAT32, 4, {1 << 21, 1 << 30, 2, 16}, {}};
  call_.v = call_.k;
  call_.v.shape[3] = 8;
  EXPECT_NO_THROW(normalised());
  call_.k.shape[0] += 1;
  expect_invalid("elements; the limit is 2^56");
}

TEST_F(Api, AForcedBackEndMustSuitTheDevice) {
  call_.backend = ONEFLASH_BACKEND_MMA;
  expect_refusal(ONEFLASH_UNSUPPORTED, "backend is 'mma', but the tensors are on the CPU");
  const Setting unknown("ONEFLASH_BACKEND", "fast");
  expect_invalid("ONEFLASH_BACKEND is 'fast'");
  const Setting gpu("ONEFLASH_BACKEND", "sm90");
  expect_refusal(ONEFLASH_UNSUPPORTED, "ONEFLASH_BACKEND is 'sm90'");
  call_.backend = ONEFLASH_BACKEND_CPU;
  EXPECT_EQ(oneflash_forward(&call_), ONEFLASH_OK);
}

TEST_F(Api, RefusesBadCpuSettings) {
  const Setting threads("ONEFLASH_NUM_THREADS", "2x");
  expect_invalid("ONEFLASH_NUM_THREADS is '2x'");
  const Setting instruction_set("ONEFLASH_CPU_ISA", "vax");
  expect_refusal(ONEFLASH_UNSUPPORTED, "ONEFLASH_CPU_ISA is 'vax'");
  EXPECT_NE(std::strstr(oneflash_describe(0), R"("instruction_set": null)"), nullptr);
}

TEST_F(Api, RefusesBadIndexValues) {
  pack_queries({0, 4, 3});
  expect_bad_index("cu_seqlens_q[2] is 3; it must be from 4 to 6");
  pack_queries({-1, 4, 6});
  expect_bad_index("cu_seqlens_q[0] is -1");
  call_.seqused_q = arrays_.ints<int64_t>({1, (int64_t{1} << 32) + 1});
  expect_bad_index("seqused_q[1] is 4294967297");
  call_.cache_batch_idx = arrays_.ints({0, 2});
  expect_bad_index("cache_batch_idx[1] is 2");
  call_.seqused_k = arrays_.ints({4, 4});
  call_.cache_leftpad = arrays_.ints({5, 0});
  expect_bad_index("cache_leftpad[0] is 5");
  call_.seqused_k = arrays_.ints({8, 9});
  call_.block_table = arrays_.ints({0, -1, 1, 2}, {2, 2});
  expect_bad_index("block_table[1, 1] is 2");
  append_one({3, 8});
  call_.block_table = arrays_.ints({0, 1}, {2, 1});
  expect_bad_index(
      "a length of 8, and k_new adds 1; it must be from 0 to 8, the rows that block_table");
  append_one({3, 5});
  call_.rotary_cos = call_.rotary_sin = arrays_.random(ONEFLASH_FLOAT32, {5, 4});
  expect_bad_index("have 5 positions");
  call_.seqused_k = arrays_.ints({4, 6});
  call_.mask = arrays_.random(ONEFLASH_BOOL, {1, 1, 3, 5});
  expect_bad_index("sequence 1 has 6 keys; the most is 5");
}

TEST_F(Api, NormalisesWindowsAndDropout) {
  call_.flags = ONEFLASH_CAUSAL | ONEFLASH_WINDOW;
  call_.window_left = int64_t{1} << 40;
  call_.window_right = 5;
  call_.chunk = INT64_MAX;
  call_.dropout = 1e-30;
  EXPECT_EQ(normalised().window.left, Window::kUnbounded);
  EXPECT_EQ(normalised().window.right, 0);
  EXPECT_EQ(normalised().window.chunk, kMaxSequence);
  EXPECT_FALSE(normalised().dropout.active());
  EXPECT_EQ(normalised().scale, 0.25F);
  call_.dropout = 0.75;
  call_.rng_state = arrays_.ints<int64_t>({1, 2});
  EXPECT_EQ(normalised().dropout.keep_scale, 4.0F);
}

TEST_F(Api, SortsStridesByMeaning) {
  pack_queries({0, 2, 6});
  call_.lse = arrays_.blank(ONEFLASH_FLOAT32, {4, 6});
  call_.bias = arrays_.random(ONEFLASH_FLOAT16, {1, 4, 5, 8});
  const Problem problem = normalised();
  const auto strides = [](const Tensor& tensor) {
    return std::vector{tensor.batch_stride, tensor.row_stride, tensor.head_stride,
                       tensor.column_stride};
  };
  EXPECT_EQ(strides(problem.q), (std::vector<int64_t>{0, 64, 16, 1}));
  EXPECT_EQ(strides(problem.lse), (std::vector<int64_t>{0, 1, 6, 0}));
  EXPECT_EQ(strides(problem.bias), (std::vector<int64_t>{0, 8, 40, 1}));
  EXPECT_EQ(problem.queries.longest, 5);
}

// Run it under the sanitisers to find overflows too.
TEST_F(Api, DamagedStructsGetAnOrdinaryVerdict) {
  append_one({1, 1});
  call_.block_table = arrays_.ints({0, 1}, {2, 1});
  call_.rotary_cos = call_.rotary_sin = arrays_.random(ONEFLASH_FLOAT32, {5, 4});
  call_.mask_tiles = arrays_.ints({1}, {1, 1, 1, 1});
  call_.bias = arrays_.random(ONEFLASH_FLOAT32, {1, 1, 3, 8});
  constexpr int64_t kValues[] = {0, 1, -1, 3, 1 << 30, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN};
  constexpr size_t kFirst = offsetof(oneflash_attention, backend);
  constexpr size_t kEnd = offsetof(oneflash_attention, user);  // callbacks cannot be checked
  std::mt19937 engine(1);
  int accepted = 0;
  for (int round = 0; round < 20000; ++round) {
    const int32_t pass = round % 2;
    oneflash_attention call = pass == ONEFLASH_FORWARD ? call_ : original_;
    for (int change = 0; change < 6; ++change) {
      const size_t offset = kFirst + engine() % ((kEnd - kFirst) / 8) * 8;
      std::memcpy(reinterpret_cast<char*>(&call) + offset, &kValues[engine() % std::size(kValues)],
                  8);
    }
    oneflash_plan plan{sizeof plan};
    const oneflash_status status = oneflash_get_plan(&call, pass, &plan);
    ASSERT_LE(status, ONEFLASH_UNSUPPORTED) << oneflash_last_error();
    accepted += status == ONEFLASH_OK ? 1 : 0;
  }
  EXPECT_GT(accepted, 1000);
  EXPECT_LT(accepted, 19000);
}

}  // namespace
}  // namespace oneflash::testing
