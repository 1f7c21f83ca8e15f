// What planning makes of a GPU's properties.
#include <gtest/gtest.h>

#include "plan/pose.h"

namespace oneflash::plan {
namespace {

ChipProperties h100() {
  return {"H100", 90, 132, 227 << 10, 50 << 20, {228 << 10, 1024, 2048, 32}};
}

Kernel kernel_of(int threads, int shared_bytes) {
  return {"family", "name", {}, threads, 1, shared_bytes, nullptr, {}};
}

TEST(Chip, BlocksAreLimitedBySharedMemoryThreadsAndCount) {
  const Chip chip(posed_as("86", h100()), {});
  EXPECT_EQ(chip.resident_blocks(kernel_of(128, 64 << 10)), 1);
  EXPECT_EQ(chip.resident_blocks(kernel_of(128, 49 << 10)), 2);
  EXPECT_EQ(chip.resident_blocks(kernel_of(128, (49 << 10) + 1)), 1);
  EXPECT_EQ(chip.resident_blocks(kernel_of(256, 0)), 6);
  EXPECT_EQ(chip.resident_blocks(kernel_of(32, 0)), 16);
}

TEST(Chip, APoseFitsAsManyBlocksAsTheOlderChip) {
  const ChipProperties real = h100();
  for (const char* architecture : {"60", "61", "70", "75", "80", "86"}) {
    const ChipProperties older = posed_as(architecture, real);
    const Chip chip(older, {}, real);
    for (int bytes = 0; bytes <= older.shared_bytes; bytes += 512) {
      for (const int threads : {32, 128, 256, 1024}) {
        const Kernel kernel = kernel_of(threads, bytes);
        const int padded = chip.shared_bytes_to_launch(kernel);
        ASSERT_TRUE(bytes <= padded && padded <= real.shared_bytes);
        ASSERT_EQ(real.multiprocessor.resident_blocks(threads, padded),
                  chip.resident_blocks(kernel))
            << "sm_" << architecture << ", " << bytes << " bytes";
      }
    }
  }
  EXPECT_EQ(Chip(real, {}).shared_bytes_to_launch(kernel_of(128, 1000)), 1000);
}

TEST(Chip, TuringWithoutTensorCoresIsKnownByName) {
  const auto lacks_them = [](const char* name) {
    ChipProperties turing = posed_as("75", h100());
    turing.name = name;
    return Chip(turing, {}).lacks_tensor_cores();
  };
  for (const char* name : {"NVIDIA GeForce GTX 1650 with Max-Q Design", "NVIDIA GeForce MX450",
                           "NVIDIA T400 4GB", "NVIDIA T600 Laptop GPU", "Quadro T2000"}) {
    EXPECT_TRUE(lacks_them(name)) << name;
  }
  for (const char* name : {"Tesla T4", "NVIDIA T4G", "GRID T4-16Q", "Tesla T10", "Quadro RTX 4000",
                           "NVIDIA GeForce RTX 2060", "NVIDIA TITAN RTX"}) {
    EXPECT_FALSE(lacks_them(name)) << name;
  }
}

}  // namespace
}  // namespace oneflash::plan
