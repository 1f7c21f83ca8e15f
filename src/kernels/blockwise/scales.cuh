// The factors of a task's scores: S = scale * (Q K^T + qv V^T), with each operand's descale.
#pragma once

#include "kernels/blockwise/task.cuh"

namespace oneflash::blockwise {

template <KernelSpec kSpec>
OF_DEVICE float descale(const Tensor& descales, const Problem& problem, const Task& task) {
  if (!kSpec.has(Feature::kDescales)) return 1.0F;
  return tile::descale_of(descales, task.item.batch, task.item.head / problem.group);
}

// With qv, `add_qv` applies K's descale.
template <KernelSpec kSpec>
OF_DEVICE float score_scale(const Problem& problem, const Task& task, bool has_qv) {
  return problem.scale * descale<kSpec>(problem.q_descale, problem, task) *
         (has_qv ? 1.0F : descale<kSpec>(problem.k_descale, problem, task));
}

template <KernelSpec kSpec, int kSize>
OF_DEVICE void add_qv(float (&scores)[kSize], const float (&qv_scores)[kSize],
                      const Problem& problem, const Task& task) {
  const float k_descale = descale<kSpec>(problem.k_descale, problem, task);
  const float v_descale = descale<kSpec>(problem.v_descale, problem, task);
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) scores[i] = scores[i] * k_descale + qv_scores[i] * v_descale;
}

}  // namespace oneflash::blockwise
