// Planning, on a made-up chip whose manifest has one row.
#include "api/normalise.h"
#include "arrays.h"
#include "core/feature_names.h"
#include "plan/planner.h"
#include "plan/select.h"
#include "plan/shared_steps.h"

namespace oneflash::testing {
namespace {

// Of a row that plain calls may take.
constexpr Features kEveryFeature = [] {
  Features all;
  all.bits = (uint64_t{1} << std::size(kFeatureNames)) - 1;
  return all - kDefiningFeatures;
}();

class Planning : public ::testing::Test {
 protected:
  plan::Chip chip_with(Features features) {
    const KernelSpec spec{.dtype = DType::kF32,
                          .rows = 64,
                          .columns = 64,
                          .features = features,
                          .warps = 4,
                          .slice = 64};
    kernels_ = {{"simt_forward", "only", spec, 128, 1, 1024, nullptr, {{60, plan::Target::kPtx}}}};
    return {{"Toy", 61, 4, 49152, 1 << 20, {98304, 0, 2048, 32}}, kernels_};
  }

  plan::Plan plan_with(Features features) {
    const plan::Chip chip = chip_with(features);
    const Problem problem = api::normalise(call_, ONEFLASH_FORWARD);
    return plan::make_plan(chip, problem, ONEFLASH_BACKEND_AUTO);
  }

  Setting any_backend_{"ONEFLASH_BACKEND", ""};
  Arrays arrays_;
  oneflash_attention call_ = dense_call(arrays_);
  std::vector<plan::Kernel> kernels_;
};

TEST_F(Planning, NoRowGetsAFeatureThatItDidNotDeclare) {
  for (int index = 0; index < std::ssize(kFeatureNames); ++index) {
    const Features one{static_cast<Feature>(index)};
    const plan::Request request{"simt_forward", DType::kF32, one};
    EXPECT_NE(plan::select(chip_with(one), request), nullptr);
    const plan::Chip chip = chip_with(kEveryFeature - one);
    EXPECT_EQ(plan::select(chip, request), nullptr);
    EXPECT_TRUE(plan::explain_refusal(chip, request).ends_with(concat("lack ", list_names(one))));
  }
}

TEST_F(Planning, ARowThatComputesSomethingElseTakesNoPlainCall) {
  for (const Feature feature : {Feature::kTangents, Feature::kIndices}) {
    EXPECT_EQ(plan::select(chip_with({feature}), {"simt_forward", DType::kF32}), nullptr);
  }
}

TEST_F(Planning, AnOptionLeftOutOfTheKernelIsRefusedByName) {
  call_.softcap = 30;
  const plan::Plan served = plan_with(kEveryFeature);
  ASSERT_EQ(served.launches.size(), 1);
  EXPECT_STREQ(served.launches[0].kernel->name, "only");
  try {
    plan_with(kEveryFeature - Features{Feature::kSoftcap});
    FAIL() << "the option was dropped";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), ONEFLASH_UNSUPPORTED);
    EXPECT_TRUE(std::string(error.what()).ends_with("lack softcap")) << error.what();
  }
}

TEST_F(Planning, TilesOfOneTokenAreCountedIn64Bits) {
  Problem problem = api::normalise(call_, ONEFLASH_FORWARD);
  problem.heads = 1;
  problem.batch = problem.queries.rows = problem.queries.longest = kMaxSequence;
  problem.queries.offsets.dtype = DType::kI32;
  EXPECT_EQ(plan::order_tiles(chip_with({}), problem, {1, false}).slots, 1U << 31);
}

}  // namespace
}  // namespace oneflash::testing
