#include "cpu/thread_count.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <thread>

#include "core/error.h"
#include "core/portable.h"
#include "cpu/openmp.h"

#if defined(__linux__)
#include <sched.h>
#elif defined(_WIN32)
#include <windows.h>

#include <bit>
#endif

namespace oneflash::cpu {
namespace {

constexpr int32_t kMaxThreads = 1024;
constexpr double kWorkForAThread =
    2e6;  // some tens of microseconds: more than it takes to wake one

int32_t quota_of(const std::string& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return INT32_MAX;
  return static_cast<int32_t>(std::min<int64_t>(ceil_div(quota, period), INT32_MAX));
}

int32_t usable_processors() {
  int32_t processors = 0;
#if defined(__linux__)
  cpu_set_t allowed;
  if (const OpenMp* runtime = loaded_openmp()) {
    processors = runtime->processors();  // OMP_PROC_BIND narrows the caller's own affinity to one
  } else if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    processors = CPU_COUNT(&allowed);
  }
#elif defined(_WIN32)
  DWORD_PTR process = 0;
  DWORD_PTR system = 0;
  if (GetProcessAffinityMask(GetCurrentProcess(), &process, &system) != 0 && process != system) {
    processors = std::popcount(process);
  }
#endif
  if (processors == 0) processors = static_cast<int32_t>(std::thread::hardware_concurrency());
  static const int32_t kQuota = [] {
    std::ifstream membership("/proc/self/cgroup");
    return quota_in_processors(membership, "/sys/fs/cgroup");
  }();
  return std::clamp(std::min(processors, kQuota), 1, kMaxThreads);
}

// ONEFLASH_NUM_THREADS, or 0.
int32_t requested_threads() {
  const char* text = std::getenv("ONEFLASH_NUM_THREADS");
  if (text == nullptr || *text == '\0') return 0;
  int32_t threads = 0;
  const char* end = text + std::strlen(text);
  if (std::from_chars(text, end, threads).ptr != end || threads < 1 || threads > kMaxThreads) {
    fail(ONEFLASH_INVALID_ARGUMENT, "ONEFLASH_NUM_THREADS is '", text,
         "'; it must be a whole number from 1 to ", kMaxThreads);
  }
  return threads;
}

}  // namespace

int32_t quota_in_processors(std::istream& membership, const std::string& mount) {
  int32_t tightest = INT32_MAX;
  for (std::string line; std::getline(membership, line);) {  // id:controllers:path
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    const bool unified = controllers.empty();
    if (!unified && concat(",", controllers, ",").find(",cpu,") == std::string::npos) continue;
    const std::string root = unified ? mount : mount + "/cpu";
    std::string path = line.substr(second + 1) + "/";
    for (size_t slash = 0; (slash = path.rfind('/')) != std::string::npos;) {
      path.resize(slash);
      tightest = std::min(tightest, quota_of(root + path));
    }
  }
  return tightest;
}

int32_t default_threads() {
  const int32_t requested = requested_threads();
  return requested != 0 ? requested : usable_processors();
}

int32_t threads_for(double work, int32_t most) {
  const int32_t requested = requested_threads();
  const double useful = std::min<double>(work / kWorkForAThread, most == 0 ? kMaxThreads : most);
  if (useful < 2) return 1;
  return static_cast<int32_t>(
      std::min<double>(useful, requested != 0 ? requested : usable_processors()));
}

}  // namespace oneflash::cpu
