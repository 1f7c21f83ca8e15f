// Any struct gives a status: never a crash, an overflow, an internal error or a wrapped size.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <span>

#include "core/problem.h"
#include "draws.h"

namespace oneflash::fuzz {
namespace {

constexpr double kMostCpuElements = 4096;
constexpr uint64_t kMostWorkspace = uint64_t{1} << 63;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s. The last error was: %s\n", what, oneflash_last_error());
  std::abort();
}

bool succeeds(oneflash_status status) {
  require(status <= ONEFLASH_WORKSPACE_TOO_SMALL, "The status does not blame the call");
  require(status == ONEFLASH_OK || *oneflash_last_error() != '\0', "A refusal has no message");
  return status == ONEFLASH_OK;
}

// Owns the memory behind one call, in pieces of the exact size, so that ASan sees a stray access.
class Memory {
 public:
  explicit Memory(Draws& draws) : draws_(draws) {}

  // Points the tensors, from `first` up to `end`, at memory. Returns false if the call is
  // too much work for a CPU, and so may only be planned.
  template <typename Call>
  bool provide(Call& call, oneflash_tensor& first, void* end) {
    bool affordable = true;
    for (oneflash_tensor& tensor : std::span(&first, static_cast<oneflash_tensor*>(end))) {
      if (tensor.dtype == ONEFLASH_ABSENT) continue;
      // The host may never follow a GPU's pointer. Damage can leave it misaligned.
      const uintptr_t unmapped = 0x500000000000 + reinterpret_cast<uintptr_t>(tensor.data) % 256;
      tensor.data = reinterpret_cast<void*>(unmapped);  // NOLINT(performance-no-int-to-ptr)
      const bool typed = 0 < tensor.dtype && tensor.dtype <= ONEFLASH_BOOL;
      if (call.device.type == ONEFLASH_CPU && typed && 0 < tensor.rank && tensor.rank <= 4) {
        affordable = affordable && allocate(tensor);
      }
    }
    return affordable;
  }

  // As many bytes as the struct claims to have.
  template <typename Call>
  const Call* as_stated(const Call& call) {
    std::vector<char>& copy = pieces_.emplace_back(std::clamp(call.struct_size, 4U, 1U << 16));
    std::memcpy(copy.data(), &call, std::min(copy.size(), sizeof call));
    return reinterpret_cast<const Call*>(copy.data());
  }

 private:
  bool allocate(oneflash_tensor& tensor) {
    double work = 1;
    double before = 0;
    double after = 1;
    bool empty = false;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      const double extent = std::max(static_cast<double>(tensor.shape[axis]), 1.0);
      const double reach = (extent - 1) * static_cast<double>(tensor.stride[axis]);
      (reach < 0 ? before : after) += std::fabs(reach);
      work *= extent;
      empty = empty || tensor.shape[axis] <= 0;
    }
    if (work > kMostCpuElements || before + after > 16 * kMostCpuElements) return false;
    if (empty) return true;
    const size_t bytes = bytes_of(static_cast<DType>(tensor.dtype));
    std::vector<char>& piece = pieces_.emplace_back(static_cast<size_t>(before + after) * bytes, 1);
    tensor.data = &piece[static_cast<size_t>(before) * bytes];
    if (tensor.dtype == ONEFLASH_INT32 || tensor.dtype == ONEFLASH_INT64) count_up(piece, bytes);
    return true;
  }

  // Small rising numbers, which pass for offsets, lengths or pages, and now and then any number.
  void count_up(std::vector<char>& piece, size_t bytes) {
    const int start = draws_.below(4);
    const int step = draws_.below(3);
    const bool wild = draws_.seldom();
    for (size_t index = 0; index < piece.size() / bytes; ++index) {
      const int64_t value =
          wild && draws_.seldom() ? draws_.number() : start + step * static_cast<int64_t>(index);
      std::memcpy(&piece[index * bytes], &value, bytes);
    }
  }

  Draws& draws_;
  std::deque<std::vector<char>> pieces_;
};

void try_attention(Draws& draws, oneflash_pass pass) {
  oneflash_attention call = draws.attention(pass == ONEFLASH_BACKWARD);
  draws.damage(call);
  // No library can tell a function from a stray address.
  call.allocate_workspace = nullptr;
  call.report_plan = nullptr;
  call.is_interrupted = nullptr;
  Memory memory(draws);
  const bool affordable = memory.provide(call, call.q, &call.user);
  oneflash_plan plan{sizeof plan};
  const bool planned = succeeds(oneflash_get_plan(memory.as_stated(call), pass, &plan));
  require(plan.workspace_bytes < kMostWorkspace, "The workspace's size has overflowed");
  if (!affordable) return;
  if (call.workspace == nullptr) {
    call.workspace = reinterpret_cast<void*>(0x600000000000);  // NOLINT(performance-no-int-to-ptr)
    call.workspace_bytes = plan.workspace_bytes;
  }
  const auto run = pass == ONEFLASH_FORWARD ? oneflash_forward : oneflash_backward;
  require(!succeeds(run(memory.as_stated(call))) || planned, "A call ran, but has no plan");
}

template <typename Call>
void try_call(Draws& draws, Call call, oneflash_tensor Call::*first,
              oneflash_status (*run)(const Call*)) {
  draws.damage(call);
  Memory memory(draws);
  if (memory.provide(call, call.*first, &call + 1)) succeeds(run(memory.as_stated(call)));
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Draws draws(data, size);
  const int choice = draws.below(16);
  if (choice < 14) {
    try_attention(draws, choice < 8 ? ONEFLASH_FORWARD : ONEFLASH_BACKWARD);
  } else if (choice == 14) {
    try_call(draws, draws.merge(), &oneflash_merge_args::outs, oneflash_merge);
  } else {
    try_call(draws, draws.dropout(), &oneflash_dropout_args::rng_state, oneflash_dropout_mask);
  }
  return 0;
}

}  // namespace oneflash::fuzz
