// Finds the instruction sets that this processor runs, and chooses among them.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "core/error.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "cpu/thread_count.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace oneflash::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_bf16 {
extern const Kernels kKernels;
}
namespace amx {
extern const Kernels kKernels;
}

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool preferred = true;  // to those before it in the list
};

#ifdef __x86_64__

struct CpuidLeaf {
  uint32_t eax = 0;
  uint32_t ebx = 0;
  uint32_t ecx = 0;
  uint32_t edx = 0;

  explicit CpuidLeaf(uint32_t leaf, uint32_t subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

// Which registers the operating system preserves.
uint32_t saved_state() {
  uint32_t low = 0;
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}

std::vector<InstructionSet> detect() {
  constexpr uint32_t kAvxState = 0x06;
  constexpr uint32_t kAvx512State = 0xE0;
  constexpr uint32_t kAvx512Bf16 = 1U << 5U;
  std::vector<InstructionSet> sets{{"baseline", &baseline::kKernels}};
  const CpuidLeaf extended(7);
  if (!has_all(CpuidLeaf(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
      !has_all(extended.ebx, bit_AVX2) || !has_all(saved_state(), kAvxState)) {
    return sets;
  }
  sets.push_back({"avx2", &avx2::kKernels});
  if (!has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ||
      !has_all(saved_state(), kAvx512State)) {
    return sets;
  }
  sets.push_back({"avx512", &avx512::kKernels});
  if (!has_all(CpuidLeaf(7, 1).eax, kAvx512Bf16)) return sets;
  // The dot product is known to outrun two FMAs only on AMD's cores.
  sets.push_back({"avx512_bf16", &avx512_bf16::kKernels, CpuidLeaf(0).ebx == signature_AMD_ebx});
#ifdef __linux__
  constexpr uint32_t kAmxTilesAndBf16 = 1U << 24U | 1U << 22U;
  constexpr uint32_t kAmxState = 0x60000;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  if (has_all(extended.edx, kAmxTilesAndBf16) && has_all(saved_state(), kAmxState) &&
      syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    sets.push_back({"amx", &amx::kKernels, true});
  }
#endif
  return sets;
}

#elif defined(__aarch64__)

std::vector<InstructionSet> detect() { return {{"neon", &baseline::kKernels}}; }

#else

std::vector<InstructionSet> detect() { return {{"baseline", &baseline::kKernels}}; }

#endif

// Never destroyed: another thread may still be in a call while the process exits.
const std::vector<InstructionSet>& supported() {
  static const auto* const kSets = new std::vector<InstructionSet>(detect());
  return *kSets;
}

std::string supported_names() {
  std::string names;
  for (const InstructionSet& set : supported()) {
    names += concat(names.empty() ? "\"" : ", \"", set.name, "\"");
  }
  return names;
}

const InstructionSet& choose() {
  const char* forced = std::getenv("ONEFLASH_CPU_ISA");
  const bool automatic = forced == nullptr || *forced == '\0';
  const auto chosen = std::find_if(supported().rbegin(), supported().rend(), [&](const auto& set) {
    return automatic ? set.preferred : std::strcmp(set.name, forced) == 0;
  });
  if (chosen != supported().rend()) return *chosen;
  fail(ONEFLASH_UNSUPPORTED, "ONEFLASH_CPU_ISA is '", automatic ? "" : forced,
       "'; this processor runs ", supported_names());
}

}  // namespace

const Kernels& choose_kernels() { return *choose().kernels; }

std::string describe() {
  // A bad setting makes calls fail, but must not hide the facts that help to mend it.
  const auto or_null = [](const auto& fact) -> std::string {
    try {
      return fact();
    } catch (const Error&) {
      return "null";
    }
  };
  return concat(R"({"instruction_set": )",
                or_null([] { return concat("\"", choose().name, "\""); }),
                R"(, "instruction_sets": [)", supported_names(), R"(], "threads": )",
                or_null([] { return concat(default_threads()); }), "}");
}

}  // namespace oneflash::cpu
