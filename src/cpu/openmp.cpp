#include "cpu/openmp.h"

#ifdef __linux__

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <sstream>
#include <string>

namespace oneflash::cpu {
namespace {

// The fork may have come before this library was loaded, so only the kernel knows.
bool is_forked() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status);
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  return !(fields >> flags) || (flags & kForkedWithoutExec) != 0;
}

template <typename Function>
bool find(const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  return function != nullptr;
}

struct Found {
  OpenMp runtime;
  pid_t process;  // the one in which it is safe, or 0
};

}  // namespace

const OpenMp* loaded_openmp() {
  static std::atomic<const Found*> known;
  const Found* found = known.load();
  if (found == nullptr) {  // looks again on each call: torch may be imported at any time
    OpenMp runtime{};
    if (!find("GOMP_parallel", runtime.parallel) ||
        !find("omp_get_max_threads", runtime.max_threads) ||
        !find("omp_get_thread_num", runtime.thread_number) ||
        !find("omp_get_num_procs", runtime.processors)) {
      return nullptr;
    }
    found = new Found{runtime, is_forked() ? 0 : getpid()};
    known.store(found);
  }
  return found->process == getpid() ? &found->runtime : nullptr;
}

}  // namespace oneflash::cpu

#else

const oneflash::cpu::OpenMp* oneflash::cpu::loaded_openmp() { return nullptr; }

#endif
