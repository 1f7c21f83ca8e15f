// What a call can ask for beyond softmax(scale Q K^T) V, one bit each. A kernel's manifest row
// declares those that it serves, and gets no call with any other.
#pragma once

#include <initializer_list>

#include "core/problem.h"

namespace oneflash {

// All but the score mods, which core/score_mod.h lists.
// X(enumerator, its name in manifests and messages, whether `problem` has it)
#define OF_FEATURES(X)                                                                            \
  X(kMask, "mask", problem.mask.present())                                                        \
  X(kBlockMask, "block_mask", problem.tile_mask.tiles.present())                                  \
  X(kDropout, "dropout", problem.dropout.active())                                                \
  X(kWindow, "window", problem.window.has_sides())                                                \
  X(kChunk, "chunk", problem.window.chunk != 0)                                                   \
  X(kSinks, "sinks", problem.sinks.present())                                                     \
  X(kVarlenQ, "varlen_q", problem.queries.packed() || problem.queries.used.present())             \
  X(kPackedK, "packed_k", problem.keys.packed())                                                  \
  X(kKeyLengths, "seqused_k", problem.keys.used.present())                                        \
  X(kBatchIndex, "cache_batch_idx", problem.cache.batch_index.present())                          \
  X(kLeftpad, "cache_leftpad", problem.cache.leftpad.present())                                   \
  X(kPaged, "block_table", problem.cache.paged())                                                 \
  /* Pages that do not hold whole groups of 8 keys of a sequence. */                              \
  X(kOddPages, "odd_pages",                                                                       \
    problem.cache.paged() && (problem.keys.rows % 8 != 0 || problem.cache.leftpad.present()))     \
  X(kAppend, "append", problem.append.present())                                                  \
  X(kPackedAppend, "packed_append", problem.append.layout.packed())                               \
  X(kRotary, "rotary", problem.append.rotary_dim != 0)                                            \
  X(kQv, "qv", problem.qv.present())                                                              \
  X(kFp8, "fp8", problem.k.dtype == DType::kE4M3)                                                 \
  X(kMixedTypes, "mixed_types", problem.q.dtype != problem.k.dtype)                               \
  X(kDescales, "descales",                                                                        \
    problem.q_descale.present() || problem.k_descale.present() || problem.v_descale.present())    \
  X(kDeterministic, "deterministic", problem.is_backward() && problem.deterministic)              \
  X(kCenterKeys, "center_keys", problem.is_backward() && problem.center_keys)                     \
  X(kDbias, "dbias", problem.is_backward() && problem.grad.dbias.present())                       \
  /* A dbias that is not dS, being without a score mod's slope, or whose sums need a fixed order. \
   */                                                                                             \
  X(kExactDbias, "exact_dbias",                                                                   \
    problem.is_backward() && problem.grad.dbias.present() &&                                      \
        (score_mods_of(problem).has_any(kSlopedScoreMods) ||                                      \
         (problem.deterministic && problem.dbias_is_shared())))                                   \
  /* Operands of any type and strides. A back end asks for it where it has made no copy. */       \
  X(kAnyLayout, "any_layout", false)                                                              \
  X(kMaxScores, "max_scores", problem.finds_max_scores)                                           \
  X(kTangents, "tangents", problem.has_tangents)                                                  \
  X(kIndices, "indices", problem.indices.present())                                               \
  X(kDiagonalDbias, "diagonal_dbias", problem.is_backward() && problem.dbias_is_by_distance())    \
  X(kMeanKey, "mean_key", problem.subtracts_mean_key)                                             \
  /* A bias that differs from query to query. */                                                  \
  X(kQueryBias, "query_bias", problem.bias.present() && !problem.bias_is_per_key())

enum class Feature {
#define OF_MOD(field, enumerator, kind) enumerator,
#define OF_ENUMERATOR(enumerator, name, present) enumerator,
  OF_SCORE_MODS(OF_MOD) OF_FEATURES(OF_ENUMERATOR)
#undef OF_ENUMERATOR
#undef OF_MOD
};

// A set of them. Its bits are public so that it can be a template argument.
struct Features {
  uint64_t bits = 0;

  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> members) {
    for (const Feature member : members) bits |= uint64_t{1} << static_cast<int>(member);
  }

  OF_PORTABLE constexpr bool has(Feature feature) const {
    return (bits >> static_cast<int>(feature) & 1U) != 0;
  }
  OF_PORTABLE constexpr bool has_any(Features others) const { return (bits & others.bits) != 0; }
  OF_PORTABLE constexpr bool empty() const { return bits == 0; }
  constexpr bool operator==(const Features&) const = default;

  friend constexpr Features operator|(Features left, Features right) {
    left.bits |= right.bits;
    return left;
  }
  friend constexpr Features operator-(Features left, Features right) {
    left.bits &= ~right.bits;
    return left;
  }
};

inline constexpr Features kSlopedScoreMods{OF_SLOPED_SCORE_MODS};
inline constexpr Features kGpuScoreMods{OF_GPU_SCORE_MODS};

// Those that put a sequence's place or length on the device.
inline constexpr Features kIndexFeatures{Feature::kVarlenQ,    Feature::kPackedK,
                                         Feature::kKeyLengths, Feature::kBatchIndex,
                                         Feature::kLeftpad,    Feature::kPaged};

// Those that change what a kernel computes. A row that has one takes only the calls that have it.
inline constexpr Features kDefiningFeatures{Feature::kTangents, Feature::kIndices};

// Those that concern only the kernel that makes dq.
inline constexpr Features kDqFeatures{Feature::kDeterministic, Feature::kCenterKeys,
                                      Feature::kDbias,         Feature::kExactDbias,
                                      Feature::kDiagonalDbias, Feature::kMeanKey};

inline constexpr const char* kFeatureNames[] = {
#define OF_NAME(enumerator, name, present) name,
#define OF_MOD(field, enumerator, kind) #field,
    OF_SCORE_MODS(OF_MOD) OF_FEATURES(OF_NAME)
#undef OF_MOD
#undef OF_NAME
};

constexpr Features score_mods_of(const Problem& problem) {
  Features found;
#define OF_DETECT(field, enumerator, kind) \
  if (is_given(problem.field)) found = found | Features{Feature::enumerator};
  OF_SCORE_MODS(OF_DETECT)
#undef OF_DETECT
  return found;
}

constexpr Features features_of(const Problem& problem) {
  Features found = score_mods_of(problem);
#define OF_DETECT(enumerator, name, present) \
  if (present) found = found | Features{Feature::enumerator};
  OF_FEATURES(OF_DETECT)
#undef OF_DETECT
  return found;
}

// For the manifest. An unknown name does not compile.
consteval Features features_named(std::initializer_list<const char*> names) {
  const auto same = [](const char* left, const char* right) {
    for (; *left == *right && *left != '\0'; ++left) ++right;
    return *left == *right;
  };
  Features found;
  for (const char* name : names) {
    if (same(name, "score_mods")) {
      found = found | kGpuScoreMods | Features{Feature::kQueryBias};
      continue;
    }
    int index = 0;
    while (!same(kFeatureNames[index], name)) ++index;
    found = found | Features{static_cast<Feature>(index)};
  }
  return found;
}

}  // namespace oneflash
