#include "cpu/thread_pool.h"

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "cpu/openmp.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif
#ifndef _WIN32
#include <pthread.h>
#endif

namespace oneflash::cpu {
namespace {

// Gives every thread of a call the same arithmetic, whatever its owner has set.
class FloatMode {
 public:
  FloatMode() { write(kWanted); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() { write(saved_); }

 private:
#if defined(__x86_64__)
  // Tiny weights would be subnormal, and those take a hundred times longer on many cores.
  static constexpr uint64_t kWanted = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kWanted = 0;
  static uint64_t read() {
    uint64_t mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kWanted = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t /*mode*/) {}
#endif

  uint64_t saved_ = read();
};

struct Job {
  const std::function<void()>& worker;
  int32_t vacancies;    // how many more helpers may join
  int32_t helping = 0;  // how many are at work
  std::atomic<bool> failed = false;
  std::exception_ptr failure;

  void work() noexcept {
    try {
      const FloatMode mode;
      worker();
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
};

// Its threads sleep when they have nothing to do, and last as long as the process.
class Pool {
 public:
  static Pool& instance() {
    static std::atomic<Pool*> current;
#ifndef _WIN32
    // The child of a fork has none of the threads, and perhaps a locked mutex: it starts afresh.
    [[maybe_unused]] static const int kRegistered =
        pthread_atfork(nullptr, nullptr, [] { current = nullptr; });
#endif
    Pool* pool = current.load();
    if (pool != nullptr) return *pool;
    auto fresh = std::make_unique<Pool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  void run(Job& job) {
    std::unique_lock lock(mutex_);
    const int32_t helpers = job.vacancies;
    grow_to(helpers);
    open_jobs_.push_back(&job);
    const bool wanted_all = helpers >= threads_;
    lock.unlock();
    if (wanted_all) {
      job_opened_.notify_all();
    } else {
      for (int32_t helper = 0; helper < helpers; ++helper) job_opened_.notify_one();
    }
    job.work();
    lock.lock();
    std::erase(open_jobs_, &job);
    helper_left_.wait(lock, [&] { return job.helping == 0; });
  }

 private:
  void grow_to(int32_t threads) {
    try {
      for (; threads_ < threads; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // the system allows no more, and fewer will do
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_opened_.wait(lock, [&] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      if (--job.vacancies == 0) std::erase(open_jobs_, &job);
      ++job.helping;
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.helping == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::condition_variable helper_left_;
  std::vector<Job*> open_jobs_;
  int32_t threads_ = 0;
};

// Asks for the whole team even when fewer are wanted, since GNU's runtime ends the threads left
// out.
void run_on_team(const OpenMp& runtime, Job& job) {
  auto member = [&] {
    if (runtime.thread_number() <= job.vacancies) job.work();
  };
  runtime.parallel([](void* body) { (*static_cast<decltype(member)*>(body))(); }, &member, 0, 0);
}

}  // namespace

void run_on_threads(int32_t threads, const std::function<void()>& worker) {
  Job job{.worker = worker, .vacancies = threads - 1};
  if (threads <= 1) {
    job.work();
  } else if (const OpenMp* runtime = loaded_openmp();
             runtime != nullptr && threads <= runtime->max_threads()) {
    run_on_team(*runtime, job);
  } else {
    Pool::instance().run(job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace oneflash::cpu
