#include "plan/recent_choices.h"

#include <array>

#include "plan/contest.h"
#include "plan/select.h"

namespace oneflash::plan {
namespace {

template <typename T>
void keep_alignment(T*& address, uintptr_t mark = 0) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  address = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) % 16 + mark);
}
void keep_alignment(Tensor& tensor) { keep_alignment(tensor.data); }
void keep_alignment(IndexArray& array) { keep_alignment(array.data); }
void keep_alignment(PositiveScalar /*scalar*/) {}

// Leaves of the addresses their alignment, and whether K's is V's. The choice is made from what is
// left, so an address that is missing here makes a call slower, but not wrong.
void forget_addresses(Problem& p) {
  const auto each = [](auto&... fields) { (keep_alignment(fields), ...); };
  keep_alignment(p.v.data, p.k.data == p.v.data ? 0 : 16);
  each(p.q, p.k, p.qv, p.out, p.lse, p.sinks, p.mask, p.indices, p.dropout.rng_state);
  each(p.q_descale, p.k_descale, p.v_descale);
#define OF_FORGET(field, feature, kind) each(p.field);
  OF_SCORE_MODS(OF_FORGET)
#undef OF_FORGET
  for (RowLayout* layout : {&p.queries, &p.keys, &p.append.layout}) {
    each(layout->offsets, layout->used);
  }
  Gradients& grad = p.grad;
  each(grad.dout, grad.dlse, grad.dq, grad.dk, grad.dv, grad.delta, grad.dsinks, grad.dbias);
  each(p.tile_mask.tiles, p.tile_mask.key_lists, p.tile_mask.entries, p.tile_mask.bits);
  each(p.cache.block_table, p.cache.batch_index, p.cache.leftpad);
  each(p.append.k, p.append.v, p.append.cos, p.append.sin, p.append.positions);
}

struct Question {
  const Chip* chip = nullptr;
  Problem problem{};
  oneflash_backend forced = ONEFLASH_BACKEND_AUTO;
  std::optional<size_t> candidate;
  int variant = 0;

  bool operator==(const Question&) const = default;
};

struct Answer {
  Question question;
  Verdict verdict{};
};

}  // namespace

Verdict choose_or_recall(const Chip& chip, const Problem& problem, oneflash_backend forced) {
  thread_local std::array<Answer, 8> answers;
  thread_local size_t oldest = 0;
  Question question{&chip, problem, forced, chosen_candidate(), chosen_variant()};
  forget_addresses(question.problem);
  for (const Answer& answer : answers) {
    if (answer.question == question) return answer.verdict;
  }
  const Verdict verdict = choose(chip, question.problem, forced);
  answers[oldest++ % answers.size()] = {question, verdict};
  return verdict;
}

}  // namespace oneflash::plan
