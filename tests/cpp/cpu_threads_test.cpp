#include <filesystem>
#include <fstream>
#include <latch>
#include <sstream>
#include <thread>

#include "arrays.h"
#include "cpu/thread_count.h"
#include "cpu/thread_pool.h"

namespace oneflash::testing {
namespace {

TEST(ThreadPool, RunsOnAsManyThreadsAsAsked) {
  std::latch together(5);
  std::atomic<int> workers = 0;
  cpu::run_on_threads(5, [&] {
    ++workers;
    together.arrive_and_wait();
  });
  EXPECT_EQ(workers, 5);
}

TEST(ThreadPool, PassesOnAHelpersException) {
  std::latch together(2);
  const auto worker = [&, caller = std::this_thread::get_id()] {
    together.arrive_and_wait();
    if (std::this_thread::get_id() != caller) throw std::bad_alloc();
  };
  EXPECT_THROW(cpu::run_on_threads(2, worker), std::bad_alloc);
}

TEST(ThreadPool, ServesConcurrentCallers) {
  const auto call_often = [] {
    for (int round = 0; round < 100; ++round) {
      std::atomic<int64_t> sum = 0;
      cpu::parallel_for(100, 1 + round % 4, [&](int64_t index) { sum += index; });
      EXPECT_EQ(sum, 4950);
    }
  };
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) caller = std::thread(call_often);
  for (std::thread& caller : callers) caller.join();
}

TEST(ThreadPool, LeavesTheCallersArithmeticAlone) {
  cpu::run_on_threads(1, [] {});
  const volatile float smallest_normal = 0x1p-126F;
  EXPECT_GT(smallest_normal / 2, 0);
}

// One key head, so that the threads share its splits, its sums of dk and dv, and the bias's.
TEST(Threads, AgreeWithOneThreadOnWorkThatTheyShare) {
  const Setting setting("ONEFLASH_NUM_THREADS", "4");
  for (const Shape& shape : {Shape{1, 300, 300, 4, 1, 64, 64}, Shape{1, 2, 6000, 8, 1, 64, 64}}) {
    const auto results_on = [&](int32_t threads) {
      Arrays arrays;
      oneflash_attention call = dense_call(arrays, shape);
      call.device.index = threads;
      call.bias = arrays.random(ONEFLASH_FLOAT32, {1, 1, 1, shape.keys});
      call.dbias = arrays.blank(ONEFLASH_FLOAT32, {1, 1, 1, shape.keys});
      EXPECT_EQ(oneflash_forward(&call), ONEFLASH_OK);
      EXPECT_EQ(oneflash_backward(&call), ONEFLASH_OK);
      std::vector<float> all;
      for (const oneflash_tensor& tensor : {call.out, call.dq, call.dk, call.dv, call.dbias}) {
        const auto* values = static_cast<const float*>(tensor.data);
        all.insert(all.end(), values, values + tensor.stride[0]);
      }
      return all;
    };
    const auto close = [](float a, float b) { return std::fabs(a - b) < 1e-3F; };
    EXPECT_TRUE(std::ranges::equal(results_on(4), results_on(1), close));
  }
}

TEST(ThreadCount, IsTheLeastOfTheSettingTheCallersLimitAndWhatTheWorkRepays) {
  const Setting setting("ONEFLASH_NUM_THREADS", "6");
  EXPECT_EQ(cpu::threads_for(1e12, 0), 6);
  EXPECT_EQ(cpu::threads_for(1e12, 3), 3);
  EXPECT_EQ(cpu::threads_for(1e12, 9), 6);
  EXPECT_EQ(cpu::threads_for(1e3, 9), 1);
}

TEST(ThreadCount, FollowsTheTightestQuotaOfAnyControlGroupAbove) {
  const std::filesystem::path mount = std::filesystem::temp_directory_path() /
                                      ("oneflash" + std::to_string(std::random_device()()));
  const auto write = [&](const char* name, const char* text) {
    std::filesystem::create_directories((mount / name).parent_path());
    std::ofstream(mount / name) << text;
  };
  const auto quota = [&](const char* membership) {
    std::istringstream lines(membership);
    return cpu::quota_in_processors(lines, mount.string());
  };
  write("pod/cpu.max", "250000 100000\n");
  write("pod/job/cpu.max", "max 100000\n");
  write("cpu/cpu.cfs_quota_us", "400000\n");
  write("cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(quota("0::/pod/job\n"), 3);
  EXPECT_EQ(quota("0::/\n"), INT32_MAX);
  EXPECT_EQ(quota("5:cpuset:/\n"), INT32_MAX);
  EXPECT_EQ(quota("5:cpuset:/\n4:cpu,cpuacct:/not/mounted/here\n"), 4);
  std::filesystem::remove_all(mount);
}

}  // namespace
}  // namespace oneflash::testing
