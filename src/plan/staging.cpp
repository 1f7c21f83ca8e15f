#include "plan/staging.h"

namespace oneflash::plan {
namespace {

enum class Role { kInput, kResult };

}  // namespace

// Calls `visit(role, original tensor, staged tensor, original extents)`.
template <typename Visit>
void Staging::for_each_tensor(Visit visit) {
  const Problem& from = original_;
  const Extents q = extents_of(from.queries, from.heads, from.head_dim);
  const Extents out = extents_of(from.queries, from.heads, from.value_dim);
  const Extents k = extents_of(from.keys, from.kv_heads, from.head_dim);
  const Extents v = extents_of(from.keys, from.kv_heads, from.value_dim);
  visit(Role::kInput, from.q, staged_.q, q);
  visit(Role::kInput, from.k, staged_.k, k);
  visit(Role::kInput, from.v, staged_.v, v);
  if (from.qv.present()) visit(Role::kInput, from.qv, staged_.qv, out);
  if (from.has_tangents) {
    const Gradients& given = from.grad;
    if (given.dq.present()) visit(Role::kInput, given.dq, staged_.grad.dq, q);
    if (given.dk.present()) visit(Role::kInput, given.dk, staged_.grad.dk, k);
    if (given.dv.present()) visit(Role::kInput, given.dv, staged_.grad.dv, v);
    visit(Role::kResult, given.dout, staged_.grad.dout, out);
  }
  if (!from.is_backward()) {
    if (from.out.present()) visit(Role::kResult, from.out, staged_.out, out);
    return;
  }
  visit(Role::kInput, from.out, staged_.out, out);
  visit(Role::kInput, from.grad.dout, staged_.grad.dout, out);
  visit(Role::kResult, from.grad.dq, staged_.grad.dq, q);
  visit(Role::kResult, from.grad.dk, staged_.grad.dk, k);
  visit(Role::kResult, from.grad.dv, staged_.grad.dv, v);
}

Staging::Staging(Builder& builder, const Problem& problem)
    : builder_(builder), original_(problem), staged_(problem) {
  const int32_t multiple = head_size_multiple(problem);
  staged_.head_dim = round_up(problem.head_dim, multiple);
  staged_.value_dim = round_up(problem.value_dim, multiple);
  for_each_tensor([&](Role role, const Tensor& original, Tensor& staged, Extents extents) {
    const int32_t columns = extents.columns;
    extents.columns = round_up(columns, multiple);
    if (extents.columns == columns && is_aligned(original, columns)) return;
    staged = allocate_tensor(builder_, original.dtype, extents);
    if (role == Role::kInput) copy_tensor(builder_, original, staged, extents, columns);
  });
}

void Staging::finish() {
  for_each_tensor(
      [&](Role role, const Tensor& original, const Tensor& staged, const Extents& extents) {
        if (role == Role::kResult && staged.data != original.data) {
          copy_tensor(builder_, staged, original, extents, extents.columns);
        }
      });
}

}  // namespace oneflash::plan
