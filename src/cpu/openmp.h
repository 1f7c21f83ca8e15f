// An OpenMP runtime that the program has loaded for itself, as torch does. Its threads spin for
// milliseconds after each parallel region, so it is faster to work on them than beside them.
#pragma once

namespace oneflash::cpu {

// These are in GNU's runtime, and in LLVM's and Intel's for compatibility.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  int (*max_threads)();
  int (*thread_number)();
  int (*processors)();
};

// Null if there is none, and in the child of a fork, where GNU's would hang.
const OpenMp* loaded_openmp();

}  // namespace oneflash::cpu
