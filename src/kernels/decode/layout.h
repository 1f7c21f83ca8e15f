// What the host and the decode kernels agree on.
//
// With few queries, attention is a matter of reading the cache once at full speed. The query heads
// of a key head are packed into the 16 rows of a tensor-core tile. The keys of the whole batch are
// cut into equal shares, one for each "team" of thread blocks; a team has a block for each key
// head, so that neighbouring bytes are read at about the same time.
#pragma once

#include "core/sequence.h"
#include "kernels/spec.h"

namespace oneflash::decode {

inline constexpr int kRows = 16;  // row = token * group + head in the group
inline constexpr int kWarps = 4;

// What there is to do for one sequence.
struct Work {
  Sequence sequence;
  Range keys;      // those that any query sees
  Range blocks;    // never empty
  int32_t groups;  // of rows, each as many as a team has
};

// Rows of one sequence that several teams have worked on.
struct Join {
  int32_t sequence;
  int32_t row;  // the first, for the team's first block
  int32_t first_team;
  int32_t teams;  // 0 for nothing to do
};

// Whether all sequences have the same queries, and their keys are told apart by lengths alone.
inline bool is_usual(const Problem& problem) {
  return !problem.queries.packed() && !problem.queries.used.present() && !problem.keys.packed() &&
         !problem.cache.batch_index.present() && !problem.cache.leftpad.present() &&
         !problem.append.layout.packed() && !problem.append.layout.used.present() &&
         problem.window.chunk == 0;
}

// Changes nothing in a usual problem.
OF_PORTABLE void drop_rare_indices(Problem& problem) {
  problem.queries.offsets = problem.queries.used = problem.keys.offsets = {};
  problem.cache.batch_index = problem.cache.leftpad = {};
  problem.append.layout.offsets = problem.append.layout.used = {};
  problem.window.chunk = 0;
}

struct Params {
  Problem problem;
  int32_t teams;
  int32_t row_tiles;  // a team has this many blocks for each key head
  bool is_usual;
  bool splits;          // if not, a team takes whole sequences
  bool copies_queries;  // they are operands as they stand
  bool appends;         // the kernel writes the new keys and rotates the queries itself

  // A team leaves at most two partial results: of a sequence that it continues (slot 0), and of one
  // that it starts (slot 1). Each row is its sums, then its reference and its total weight.
  float* partials;
  Join*
      joins;  // one for each sequence if no sequence has more rows than a team, else for each team
  bool joins_by_sequence;
  int32_t join_rows;  // the most that a block has

  static constexpr int kStripColumns = 128;  // of a block that joins
  OF_PORTABLE constexpr int32_t join_strips() const {
    return ceil_div(problem.value_dim, kStripColumns);
  }
  OF_PORTABLE constexpr int32_t team_size() const { return problem.kv_heads * row_tiles; }
  OF_PORTABLE constexpr int32_t partial_floats() const { return problem.value_dim + 4; }
  OF_PORTABLE constexpr int64_t partial_offset(int32_t team, int slot, int32_t member,
                                               int row) const {
    return (((int64_t{team} * 2 + slot) * team_size() + member) * kRows + row) * partial_floats();
  }
};

// The spec's `columns` are the keys of a warp's step. With `slice`, the warps share each step's
// keys and take that many columns of V each, with a like part of K; otherwise each has keys of its
// own. With `latent`, the scores also have a term in V.
template <KernelSpec kSpec>
struct Layout : DefaultLayout {
  static constexpr int kThreads = 32 * kWarps;
  // No more than two blocks may fit a multiprocessor. With room for a third, blocks that start
  // early would be spread unevenly.
  static constexpr int kLeastSharedBytes = 76 * 1024;

  static constexpr int kSlices = kSpec.slice != 0 ? kSpec.value_dim / kSpec.slice : 1;
  static constexpr int kStreams = kWarps / kSlices;  // of keys
  static constexpr int kBlockKeys = kStreams * kSpec.columns;
  static constexpr int kKeyColumns = kSpec.head_dim / kSlices;
  static constexpr int kValueColumns = kSpec.value_dim / kSlices;
  static constexpr int kQueryColumns = kSpec.head_dim + (kSpec.latent ? kSpec.value_dim : 0);
  static constexpr int kElementBytes = bytes_of(kSpec.dtype);

  // Two steps of the slices' partial scores.
  static constexpr int kExchangeFloats = kSlices > 1 ? kThreads* kSpec.columns : 4;

  // Rows are padded by 16 bytes, which spreads a column over the banks.
  static constexpr int kKeyPitch = kKeyColumns * kElementBytes + 16;
  static constexpr int kValuePitch = kValueColumns * kElementBytes + 16;

  struct alignas(16) Stage {
    unsigned char keys[kSpec.columns * kKeyPitch];
    unsigned char values[kSpec.columns * kValuePitch];
  };

  struct alignas(16) Result {
    float sums[kRows][kSpec.value_dim + 8];
    float references[kRows];
    float weights[kRows];
  };

  struct Shared {
    union {
      Stage stages[kWarps][kSpec.stages];
      Result results[kStreams];
      unsigned char padding[kLeastSharedBytes - 2 * kRows * kQueryColumns];
    };
    alignas(16) uint16_t queries[kRows][kQueryColumns + 8];
    alignas(16) float exchange[kExchangeFloats];
    float query_scales[kRows];
    int64_t warp_costs[kWarps];
    int64_t start_position;
    int32_t start_sequence;
    Work start_work;
  };
};

template <KernelSpec>
struct JoinLayout : DefaultLayout {
  struct Shared {
    alignas(16) float sums[kThreads / 32][Params::kStripColumns];
    float references[kThreads / 32];
    float weights[kThreads / 32];
  };
};

}  // namespace oneflash::decode
