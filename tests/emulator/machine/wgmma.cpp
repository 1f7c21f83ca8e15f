// The warpgroup's matrix product. A batch reads shared memory and writes its accumulators only when
// the first warp waits for it, by which time all four must have committed it.
#include "kernels/ptx/wgmma.cuh"

#include <bit>
#include <cmath>
#include <cstring>
#include <deque>

#include "machine/block.h"
#include "machine/memory.h"
#include "machine/numbers.h"

namespace oneflash::emulator {
namespace {

constexpr int kWarpgroupThreads = 128;
constexpr int kRows = 64;
constexpr int kMaxColumns = 256;
constexpr int kMaxDepth = 32;

// An operand as floats, with the summed index first.
using Operand = float[kMaxDepth][kMaxColumns];

int depth_of(DType type) { return 32 / bytes_of(type); }

// Reads `extent` rows of A, or columns of B, through a descriptor.
void read_operand(uint64_t descriptor, DType type, bool transposed, int extent, Operand& operand) {
  const auto field = [&](int shift) {
    return static_cast<uint32_t>(descriptor >> shift & 0x3FFF) << 4;
  };
  const uint32_t start = here.rank() << kRankShift | field(0);
  const uint32_t leading_bytes = field(16);
  const uint32_t stride_bytes = field(32);
  const uint32_t width = 256U >> (descriptor >> 62);
  if (width == 256 || (descriptor & 0x3FFFC000C000C000) != 0) {
    fault("a descriptor without swizzle, or with a base offset or stray bits, is not emulated");
  }
  const int chunk_elements = depth_of(type) / 2;
  const auto read_chunk = [&](uint32_t address, float* elements) {
    uint32_t words[4];
    std::memcpy(words, read_shared_async(swizzled(address, width), 16, 16), 16);
    decode_words(type, words, 4, elements);
  };
  const auto row_address = [&](int row) {
    return start + row / 8 * stride_bytes + row % 8 * width;
  };
  if (transposed) {
    if (bytes_of(type) != 2) fault("only 16-bit operands can be transposed");
    for (int k = 0; k < depth_of(type); ++k) {
      for (int index = 0; index < extent; index += chunk_elements) {
        const uint32_t byte = 2 * index;
        read_chunk(row_address(k) + byte / width * leading_bytes + byte % width,
                   &operand[k][index]);
      }
    }
    return;
  }
  for (int index = 0; index < extent; ++index) {
    float elements[kMaxDepth];
    read_chunk(row_address(index), elements);
    read_chunk(row_address(index) + 16, elements + chunk_elements);
    for (int k = 0; k < depth_of(type); ++k) operand[k][index] = elements[k];
  }
}

void add_products(float* sums, int columns, const Operand& a, int row, const Operand& b) {
  float products[kMaxColumns];
  std::fill_n(products, columns, 0.0F);
  for (int k = 0; k < kMaxDepth / 2; ++k) {
    for (int column = 0; column < columns; ++column) products[column] += a[k][row] * b[k][column];
  }
  for (int column = 0; column < columns; ++column) sums[column] += products[column];
}

// As on an H100, bit for bit: every term, and then the result, is cut off 13 bits below the largest
// exponent. A product's exponent is the sum of its factors'.
void add_fp8_products(float* sums, int columns, const Operand& a, int row, const Operand& b) {
  constexpr int kKeptBits = 13;
  const auto power_of = [](float x) {
    return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & 0x7F800000U);
  };
  const auto fp8_power_of = [&](float x) {
    return x == 0.0F ? 0.0F : std::max(power_of(x), 0x1p-6F);
  };
  float scales[kMaxColumns];
  for (int column = 0; column < columns; ++column) {
    scales[column] = std::max(power_of(sums[column]), 0x1p-100F);
  }
  for (int k = 0; k < kMaxDepth; ++k) {
    const float left = fp8_power_of(a[k][row]);
    for (int column = 0; column < columns; ++column) {
      scales[column] = std::max(scales[column], left * fp8_power_of(b[k][column]));
    }
  }
  for (int column = 0; column < columns; ++column) {
    scales[column] = (1 << kKeptBits) / scales[column];
    sums[column] = std::trunc(sums[column] * scales[column]);
  }
  for (int k = 0; k < kMaxDepth; ++k) {
    for (int column = 0; column < columns; ++column) {
      sums[column] += std::trunc(a[k][row] * b[k][column] * scales[column]);
    }
  }
  for (int column = 0; column < columns; ++column) {
    sums[column] = truncate_fraction(sums[column] / scales[column], kKeptBits);
  }
}

struct Product {
  WgmmaInstruction instruction;
  uint64_t batch;
  float* d[kWarpgroupThreads];
  uint32_t a_words[kRows][8];

  static int row_of(int thread, int half) { return thread / 32 * 16 + thread % 32 / 4 + 8 * half; }

  void read_a(Operand& a) const {
    if (!instruction.a_in_registers) {
      return read_operand(instruction.a, instruction.type, instruction.transpose_a, kRows, a);
    }
    for (int row = 0; row < kRows; ++row) {
      float elements[kMaxDepth];
      decode_words(instruction.type, a_words[row], 8, elements);
      for (int k = 0; k < depth_of(instruction.type); ++k) a[k][row] = elements[k];
    }
  }

  void execute() const {
    static Operand a;
    static Operand b;
    const int columns = instruction.columns;
    read_a(a);
    read_operand(instruction.b, instruction.type, instruction.transpose_b, columns, b);
    for (int row = 0; row < kRows; ++row) {
      const auto accumulator = [&](int column) -> float& {
        return d[row / 16 * 32 + row % 8 * 4 + column % 8 / 2]
                [column / 8 * 4 + row / 8 % 2 * 2 + column % 2];
      };
      float sums[kMaxColumns];
      for (int column = 0; column < columns; ++column) {
        sums[column] = instruction.accumulate ? accumulator(column) : 0.0F;
      }
      (instruction.type == DType::kE4M3 ? add_fp8_products : add_products)(sums, columns, a, row,
                                                                           b);
      for (int column = 0; column < columns; ++column) accumulator(column) = sums[column];
    }
  }
};

class Warpgroup final : Waitable {
 public:
  std::string describe(int batch) const override {
    return concat("the rest of its warpgroup to commit wgmma batch ", batch);
  }

  void fence() { self().fenced = true; }

  void issue(const WgmmaInstruction& instruction, float* d, const uint32_t* a) {
    Member& member = self();
    if (!member.fenced) fault("wgmma without a wgmma.fence since the last wait");
    if (member.issued < executed_) fault("the warpgroup has diverged at a wgmma");
    const size_t index = member.issued++ - executed_;
    if (index == products_.size()) products_.push_back({instruction, member.batches, {}, {}});
    Product& product = products_[index];
    if (!(product.instruction == instruction) || product.batch != member.batches) {
      fault("the warpgroup's threads disagree about a wgmma");
    }
    const int thread = here.thread % kWarpgroupThreads;
    product.d[thread] = d;
    for (int i = 0; a != nullptr && i < 4; ++i) {
      product.a_words[Product::row_of(thread, i % 2)][thread % 4 + i / 2 * 4] = a[i];
    }
  }

  void commit() {
    const uint64_t batch = self().batches++;
    if (batch - committed_ == commits_.size()) commits_.push_back(0);
    if (++commits_[batch - committed_] < kWarpgroupThreads) return;
    commits_.pop_front();
    ++committed_;
    wake_all();
  }

  void wait(uint64_t pending) {
    Member& member = self();
    if (member.batches <= pending) return;
    const uint64_t needed = member.batches - pending;
    while (committed_ < needed) sleep(static_cast<int>(needed - 1));
    for (; !products_.empty() && products_.front().batch < needed; products_.pop_front()) {
      for (const float* d : products_.front().d) {
        if (d == nullptr) fault("the warpgroup has diverged at a wgmma");
      }
      products_.front().execute();
      ++executed_;
    }
    if (pending == 0) member.fenced = false;
  }

  void check_finished() {
    if (self().issued > executed_) fault("returns without waiting for a wgmma");
  }

 private:
  struct Member {
    uint64_t issued = 0;
    uint64_t batches = 0;
    bool fenced = false;
  };

  Member& self() { return members_[here.thread % kWarpgroupThreads]; }

  std::array<Member, kWarpgroupThreads> members_{};
  std::deque<Product> products_;  // issued and not yet executed
  uint64_t executed_ = 0;
  uint64_t committed_ = 0;   // batches that every thread has committed
  std::deque<int> commits_;  // the threads that have committed each later one
};

struct Warpgroups final : Unit {
  std::array<Warpgroup, kMaxThreads / kWarpgroupThreads> all;

  Warpgroup& own() { return all[here.thread / kWarpgroupThreads]; }

  void start_block() override {
    if (here.launch->architecture == 90) all.fill({});
  }
  void finish_thread() override {
    if (here.launch->architecture == 90) own().check_finished();
  }
} warpgroups;

}  // namespace

void wgmma(const WgmmaInstruction& instruction, float* d, const uint32_t* a) {
  require_hopper("wgmma");
  warpgroups.own().issue(instruction, d, a);
}

void wgmma_wait(int pending) {
  ptx::sync_warp();
  warpgroups.own().wait(pending);
}

}  // namespace oneflash::emulator

namespace oneflash::ptx {

void wgmma_fence() { emulator::warpgroups.own().fence(); }
void wgmma_commit() { emulator::warpgroups.own().commit(); }

}  // namespace oneflash::ptx
