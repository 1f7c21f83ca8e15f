// The GPU back ends, as the dispatcher sees them.
#pragma once

#include "cuda/launcher.h"
#include "oneflash.h"

namespace oneflash::cuda {

struct Backend {
  oneflash_backend id;
  const char* name;
  const char* family;  // a kernel family that is present wherever the back end can run
  // Why it cannot serve the call, to follow "because"; null if it can.
  const char* (*refusal)(const Device& device, const Problem& problem, oneflash_pass pass);
  // New keys are in the cache already, and queries rotated, except for kDecodeBackend.
  void (*forward)(Launcher& launcher, const Problem& problem);
  // Writes every gradient but dsinks. Returns delta, which is 0 in rows of no sequence.
  Tensor (*backward)(Launcher& launcher, const Problem& problem);
};

extern const Backend kDecodeBackend;  // it has no backward, and appends by itself
extern const Backend kSm90Backend;
extern const Backend kMmaBackend;
extern const Backend kSimtBackend;

}  // namespace oneflash::cuda
