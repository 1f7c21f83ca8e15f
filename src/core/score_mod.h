// The score mods: options that rewrite each score between S = scale Q K^T and the masks.
// docs/architecture.md walks through adding one.
#pragma once

// X(field of oneflash_attention and of Problem, its Feature, its kind). The kinds are:
//   PositiveScalar  a double in the call and a float in the problem; 0 for none
//   PerHead         float32 (heads) or (batch, heads)
//   PerScore        any float type (batch, heads, queries, keys), where any extent may be 1
#define OF_SCORE_MODS(X)               \
  X(softcap, kSoftcap, PositiveScalar) \
  X(alibi_slopes, kAlibi, PerHead)     \
  X(bias, kBias, PerScore)

// Those whose derivative is not 1.
#define OF_SLOPED_SCORE_MODS Feature::kSoftcap

// Those that kernels/attention/score_mod.cuh applies: "score_mods" in a manifest row. GPUs refuse
// any other.
#define OF_GPU_SCORE_MODS Feature::kSoftcap, Feature::kAlibi, Feature::kBias
