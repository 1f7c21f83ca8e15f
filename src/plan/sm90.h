// What the two passes of the Hopper back end share.
#pragma once

#include "kernels/sm90/layout.h"
#include "plan/backends.h"
#include "plan/tensor_maps.h"

namespace oneflash::plan::hopper {

// A kernel and its schedule.
struct Step {
  const Kernel* kernel;
  Schedule schedule;
};

Request request_for(std::string_view family, const Problem& problem, Job job = Job::kAny);

// With a bias that the copy engine cannot read, or a boolean mask, put into the kernels' own form.
Problem with_score_terms_ready(Builder& builder, const Problem& problem);

void set_map(sm90::Params& params, int place, const PlannedMap& planned);

// `params` has its problem and flags set.
void launch(Builder& builder, const Step& step, sm90::Params& params);

std::optional<Refusal> offer_forward(const CostModel& model, Contest& contest);
void forward(Builder& builder, const Problem& given, const Choice& choice);
std::optional<Refusal> offer_backward(const CostModel& model, Contest& contest);
Tensor backward(Builder& builder, const Problem& given, const Choice& choice);

}  // namespace oneflash::plan::hopper
