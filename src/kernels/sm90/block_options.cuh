// What a consumer needs to apply the options to one block.
#pragma once

#include "kernels/attention/gradient.cuh"
#include "kernels/sm90/consumer.cuh"

namespace oneflash::sm90 {

template <KernelSpec kSpec>
OF_DEVICE auto place_of(const Problem& problem, const Consumer<kSpec>& consumer,
                        const Block& block) {
  const WorkItem& item = consumer.tile().item;
  const GqaPacking::Row first = consumer.packed_row(0);
  const GqaPacking::Row second = consumer.packed_row(1);
  return attention::ScorePlace<kSpec.rows_are_keys()>{item.batch,
                                                      block.head + first.head,
                                                      item.row + first.token,
                                                      block.column,
                                                      band_of<kSpec>(problem, item.sequence),
                                                      second.token - first.token,
                                                      second.head - first.head};
}

// Meant for the time in which the block's scores are being computed.
template <KernelSpec kSpec>
OF_DEVICE auto draw_dropout(const Problem& problem, const Consumer<kSpec>& consumer,
                            const Block& block) {
  constexpr int kSize = kSpec.columns / 2;
  if constexpr (kSpec.has(Feature::kDropout)) {
    if (problem.dropout.active()) {
      return attention::kept_bits<kSize>(block.dropout, problem.dropout.threshold,
                                         place_of(problem, consumer, block));
    }
  }
  return attention::FragmentBits<kSize>{};
}

// The bias that the loader has put beside a stage of the qk pipeline.
template <KernelSpec kSpec>
struct StreamedBias {
  using Tile = typename Layout<kSpec>::BiasTile;
  static constexpr bool kIsOrdinary = !Layout<kSpec>::kForward;

  uint32_t stage;

  template <int kSize, typename Place, typename Visit>
  OF_DEVICE void for_each(const Problem& /*problem*/, const Place& /*place*/, Visit visit) const {
    const uint32_t address =
        ptx::shared_address(&ptx::shared_memory<typename Layout<kSpec>::Shared>().bias[stage]);
    const int lane = tile::lane();
    const int warp_row = (ptx::thread_index() - kWarpgroupThreads) / 32 * 16;
    OF_UNROLL
    for (int step = 0; step < kSpec.columns / 16; ++step) {
      uint32_t words[4];
      if constexpr (kSpec.rows_are_keys()) {
        ptx::load_matrices_transposed(words,
                                      address + Tile::offset(16 * step + lane / 16 * 8 + lane % 8,
                                                             2 * warp_row + lane / 8 % 2 * 16));
      } else {
        ptx::load_matrices(
            words, address + Tile::offset(warp_row + lane % 16, 32 * step + lane / 16 * 16));
      }
      OF_UNROLL
      for (int i = 0; i < 8; ++i) {
        visit(8 * step + i, tile::unpack_pair<kSpec.dtype>(words[i / 2], i % 2));
      }
    }
  }
};

// A per-key bias, which the loader has put in shared memory, or else any other where it lies.
template <KernelSpec kSpec>
struct StagedKeyBias {
  uint32_t stage;

  template <int kSize, typename Place, typename Visit>
  OF_DEVICE void for_each(const Problem& problem, const Place& place, Visit visit) const {
    if (kSpec.has(Feature::kQueryBias) && !problem.bias_is_per_key()) {
      return attention::for_each_bias<kSize>(problem.bias, place, visit);
    }
    const float* values =
        ptx::shared_memory<typename Layout<kSpec>::Shared>().key_bias.values[stage];
    OF_UNROLL
    for (int i = 0; i < kSize; ++i) visit(i, attention::ColumnStats::read(values, i));
  }
};

// A per-key bias, where rows are keys.
struct RowBias {
  template <int kSize, typename Place, typename Visit>
  OF_DEVICE void for_each(const Problem& problem, const Place& place, Visit visit) const {
    attention::for_each_bias_of_rows<kSize>(problem.bias, place, visit);
  }
};

template <KernelSpec kSpec>
OF_DEVICE auto bias_of(const Block& block, uint32_t qk_stage) {
  if constexpr (kSpec.streams_bias) {
    return StreamedBias<kSpec>{qk_stage};
  } else if constexpr (Layout<kSpec>::kStagesKeyBias) {
    return StagedKeyBias<kSpec>{block.flags >> Block::kKeyBiasShift};
  } else if constexpr (Layout<kSpec>::kReadsKeyBias && !kSpec.has(Feature::kQueryBias)) {
    return RowBias{};
  } else {
    return attention::BiasInPlace{};
  }
}

template <KernelSpec kSpec>
OF_DEVICE bool rewrites_scores(const Problem& problem, const Block& block, float scale) {
  constexpr Features kOthers = kSpec.features - Features{Feature::kBias};
  if (attention::OrdinaryBias<decltype(bias_of<kSpec>(block, 0))> ||
      (Layout<kSpec>::kReadsKeyBias && (block.flags & Block::kZeroBias) != 0)) {
    return attention::rewrites_scores<kOthers>(problem, scale);
  }
  return attention::rewrites_scores<kSpec.features>(problem, scale);
}

}  // namespace oneflash::sm90
