// The GPU back ends, as the planner sees them. Each offers its ways to serve a call, and builds the
// plan of the one that the cost model picks.
#pragma once

#include <optional>

#include "oneflash.h"
#include "plan/builder.h"
#include "plan/contest.h"
#include "plan/select.h"

namespace oneflash::plan {

// Why a back end cannot serve a call: a limit of its own, or else a request that no row serves.
struct Refusal {
  const char* limit = nullptr;  // to follow "because"
  Request request;
};

struct Backend {
  oneflash_backend id;
  const char* name;
  const char* family;  // a kernel family that is present wherever the back end can run
  std::optional<Refusal> (*offer)(const CostModel& model, Contest& contest);
  // New keys are in the cache already, and queries rotated, except for decode.
  void (*forward)(Builder& builder, const Problem& problem, const Choice& choice);
  // Writes every gradient but dsinks. Returns delta, which is 0 in rows of no sequence.
  Tensor (*backward)(Builder& builder, const Problem& problem, const Choice& choice);
};

inline std::optional<Refusal> unless_served(const Chip& chip, const Request& request) {
  if (select(chip, request) != nullptr) return std::nullopt;
  return Refusal{nullptr, request};
}

// These two have no backward, and append by themselves.
extern const Backend kDecodeBackend;
extern const Backend kSimtDecodeBackend;

extern const Backend kWgmmaBackend;  // part of sm90
extern const Backend kSm90Backend;
extern const Backend kMmaBackend;
extern const Backend kSimtBackend;

}  // namespace oneflash::plan
