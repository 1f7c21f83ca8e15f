// A consumer warpgroup's side of the pipelines, and the products that it issues.
#pragma once

#include <type_traits>

#include "kernels/attention/partial_row.cuh"
#include "kernels/ptx/matrix.cuh"
#include "kernels/sm90/planner.cuh"
#include "kernels/tile/async_registers.cuh"

namespace oneflash::sm90 {

using tile::await_gemms;
using tile::pin_all;

// `kWhich` is kQk or kVdo.
template <KernelSpec kSpec, int kWhich>
struct Operand {
  using L = Layout<kSpec>;
  using Resident = std::conditional_t<kWhich == 0, typename L::ResidentQk, typename L::ResidentVdo>;
  using Streamed = std::conditional_t<kWhich == 0, typename L::StreamedQk, typename L::StreamedVdo>;
  static constexpr int kStages = kWhich == 0 ? kSpec.stages : L::kVdoStages;
  static constexpr int kOffset = kWhich * L::ResidentQk::kBytes;
  static constexpr bool kInRegisters = kWhich < kSpec.register_operands;

  uint32_t registers[kInRegisters ? Resident::kRowSteps : 1][4];
};

// As a descriptor takes it. Only descriptors may use it in a cluster.
template <KernelSpec kSpec>
OF_DEVICE uint32_t operand_address(const void* operand) {
  const uint32_t address = ptx::shared_address(operand);
  return kSpec.paired ? ptx::address_in_block(0, address) : address;
}

// A consumer's place in the qk or the vdo pipeline.
template <KernelSpec kSpec, int kWhich>
class StreamedPipeline {
 public:
  using Shared = typename Layout<kSpec>::Shared;

  OF_DEVICE explicit StreamedPipeline(Shared& shared) : shared_(shared) {}

  OF_DEVICE uint32_t stage() const { return state_.stage; }
  OF_DEVICE uint32_t address(uint32_t stage) const {
    if constexpr (kWhich == 0) return operand_address<kSpec>(&shared_.qk[stage]);
    return operand_address<kSpec>(&shared_.vdo[stage]);
  }
  // `zero` lets the test depend on other values.
  OF_DEVICE bool has_arrived(uint32_t zero = 0) const {
    return ptx::barrier_test(pipeline().full[state_.stage], state_.full_parity() + zero);
  }
  OF_DEVICE void await() const {
    ptx::barrier_wait(pipeline().full[state_.stage], state_.full_parity());
  }
  OF_DEVICE void release(uint32_t stage) const {
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::barrier_arrive(pipeline().empty[stage]);
  }
  // Moves on, and returns the stage that it was at.
  OF_DEVICE uint32_t advance() {
    const uint32_t stage = state_.stage;
    state_.advance();
    return stage;
  }

 private:
  OF_DEVICE auto& pipeline() const {
    if constexpr (kWhich == 0) {
      return shared_.qk_pipeline;
    } else {
      return shared_.vdo_pipeline;
    }
  }

  Shared& shared_;
  tile::PipelineState<Operand<kSpec, kWhich>::kStages> state_;
};

template <KernelSpec kSpec>
class Consumer {
 public:
  using L = Layout<kSpec>;
  static constexpr bool kReleasesAtOnce =
      !L::kStagesResults && kSpec.register_operands == L::kResidents && !kSpec.adds_dq;
  // The next tile's resident operands can only start to load when this one's last scores are done.
  static constexpr bool kResidentsComeLate =
      !L::kStagesResults && !kReleasesAtOnce && !kSpec.adds_dq;
  static_assert(!kResidentsComeLate || kSpec.register_operands == 0);
  static_assert(kResidentsComeLate || !kSpec.paired, "see operand_address");

  OF_DEVICE int warpgroup() const { return warpgroup_; }

  OF_DEVICE Consumer(const Params& params, typename L::Shared& shared, int warpgroup)
      : qk(shared),
        vdo(shared),
        schedule_(params.schedule),
        shared_(shared),
        warpgroup_(warpgroup) {
    if (warpgroup == L::kWarpgroups - 1) ping_pong_arrive();
  }

  // The tile that `next_tile` last found, and the one before it.
  OF_DEVICE const Tile& tile() const { return shared_.tiles[tile_count_ % L::kTiles]; }
  OF_DEVICE const Tile& finished_tile() const {
    return shared_.tiles[(tile_count_ - 1) % L::kTiles];
  }

  // The lane's first row, counted from the tile's.
  OF_DEVICE int lane_row() const {
    return warpgroup_ * kWarpgroupRows + warp_row() + tile::lane_row();
  }

  // The token and head of one of the lane's two rows, counted from the tile's.
  OF_DEVICE GqaPacking::Row packed_row(int half) const {
    if constexpr (!kSpec.split_kv) return {lane_row() + 8 * half, 0, true};
    return schedule_.packing.row(warpgroup_, warp_row() + ptx::fresh_lane() / 4 + 8 * half);
  }

  // Whether the finished tile is a split, and where the lane's row of its partial result goes.
  OF_DEVICE bool finished_a_split() const {
    return kSpec.split_kv && ptx::any(finished_tile().split.is_partial());
  }
  OF_DEVICE float* partial_row(int half) const {
    const int row = warpgroup_ * kWarpgroupRows + warp_row() + ptx::fresh_lane() / 4 + 8 * half;
    return attention::partial_row<kSpec>(schedule_.split_kv, finished_tile().split.partial(), row);
  }

  // Whether a row of the finished tile is one of its sequence's.
  OF_DEVICE bool is_result(const GqaPacking::Row& row) const {
    const WorkItem& item = finished_tile().item;
    return row.exists &&
           Range{0, item.rows(kSpec.rows_are_keys()).length}.contains(item.row + row.token);
  }

  // Waits for the next tile's resident operands. Returns false if there is no more work.
  OF_DEVICE bool next_tile() {
    leave_tile();
    return await_tile();
  }

  // Its two halves.
  OF_DEVICE void leave_tile() { ++tile_count_; }
  OF_DEVICE bool await_tile() {
    const auto state = tile::PipelineState<kSpec.resident_stages>::at(tile_count_);
    ptx::barrier_wait(shared_.resident_pipeline[warpgroup_].full[state.stage], state.full_parity());
    const bool exists = ptx::any(tile().exists);
    copy_to_registers(qk_operand_);
    copy_to_registers(vdo_operand_);
    if (kReleasesAtOnce) release_residents(tile_count_);
    return exists;
  }

  // The block at the head of the qk pipeline, which has been awaited.
  OF_DEVICE Block block() const {
    Block block = shared_.blocks[qk.stage()];
    block.flags = ptx::shuffle(block.flags, 0);  // tells the compiler that the warp agrees
    return block;
  }

  // Call when a block's products with the resident operands are complete.
  OF_DEVICE void finish_scores(const Block& block) {
    if (kResidentsComeLate && block.is_last()) release_residents(tile_count_);
  }

  // Ping-pong: warpgroups issue their GEMMs in turn, so one's softmax runs beside another's GEMMs.
  OF_DEVICE void ping_pong_wait(uint32_t zero = 0) const {
    ptx::named_sync(1 + warpgroup_ + static_cast<int>(zero), 2 * kWarpgroupThreads);
  }
  OF_DEVICE void ping_pong_arrive() const {
    ptx::named_arrive(warpgroup_ + 1 == L::kWarpgroups ? 1 : 2 + warpgroup_, 2 * kWarpgroupThreads);
  }

  // A zero that depends on `values`. ptxas moves arithmetic freely across barriers and waits,
  // towards its first use; an instruction that takes this zero holds it back.
  template <typename... Values>
  OF_DEVICE uint32_t zero_after(const Values&... values) const {
    return (fold(values) | ...) & opaque_zero();
  }

  // The four GEMMs, each issued as one wgmma group. Where rows are keys, read them transposed.

  // S (64, columns) = Q K^T, for the block at the head of its pipeline.
  OF_DEVICE void gemm_qk(float (&scores)[kSpec.columns / 2]) { issue_scores<kQk>(scores); }
  // dP (64, columns) = dO V^T, likewise.
  OF_DEVICE void gemm_dp(float (&dp)[kSpec.columns / 2]) { issue_scores<kVdo>(dp); }
  // O (64, value_dim) += P V, or dV += P^T dO. With `fresh` it overwrites the sum.
  template <typename Sum, typename Probs>
  OF_DEVICE void gemm_pv(Sum& sum, Probs& probs, uint32_t stage, bool fresh) {
    issue_sum<kVdo>(sum, probs, stage, fresh);
  }
  // dQ (64, head_dim) += dS K, or dK += dS^T Q.
  template <typename Sum, typename Probs>
  OF_DEVICE void gemm_ds(Sum& sum, Probs& ds, uint32_t stage, bool fresh) {
    issue_sum<kQk>(sum, ds, stage, fresh);
  }

  // The lane's shares of its two rows of dO * O, with the tile's O in a stage of the qk pipeline.
  OF_DEVICE void multiply_rows(float (&sums)[2], uint32_t stage) const {
    const uint32_t dout = resident_address(tile_count_) + Operand<kSpec, kVdo>::kOffset;
    const uint32_t out = qk.address(stage) + warpgroup_ * kWarpgroupRows * tile::kPanelWidth;
    float parts[4] = {};
    OF_UNROLL
    for (int step = 0; step < L::ResidentVdo::kRowSteps; ++step) {
      uint32_t left[4];
      uint32_t right[4];
      ptx::load_matrices(left, dout + matrix_offset<typename L::ResidentVdo>(step));
      ptx::load_matrices(right, out + matrix_offset<typename L::StreamedQk>(step));
      OF_UNROLL
      for (int i = 0; i < 8; ++i) {
        parts[i / 2] += tile::unpack_pair<kSpec.dtype>(left[i / 2], i % 2) *
                        tile::unpack_pair<kSpec.dtype>(right[i / 2], i % 2);
      }
    }
    sums[0] = parts[0] + parts[2];
    sums[1] = parts[1] + parts[3];
  }

  // Writes the lane's two rows of a result of the finished tile, each times its factor.
  template <int kWhich, int kSize>
  OF_DEVICE void epilogue(const Problem& problem, const float (&sum)[kSize],
                          const float (&factor)[2]) const {
    const Tensor& result = result_tensor(problem, kSpec.dq, kSpec.rows_are_keys(), kWhich);
    // The sum over a part of a group stays float32; see plan/gqa_split.h.
    const bool is_part = kSpec.rows_are_keys() && result.dtype == DType::kF32;
    if constexpr (kSpec.split_kv) {
      if (finished_a_split()) {
        OF_UNROLL
        for (int half = 0; half < 2; ++half) {
          tile::store_row_unrounded(partial_row(half), is_result(packed_row(half)), 2 * kSize, sum,
                                    half, 1.0F);
        }
        return;
      }
    }
    if (L::kStagesResults && !is_part) {
      stage_result<kWhich>(sum, factor);
      return;
    }
    const WorkItem& item = finished_tile().item;
    const int64_t stride = result.row_stride << (is_part ? 1 : 0);
    const int32_t columns = kWhich == 0 && !L::kForward ? problem.head_dim : problem.value_dim;
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const GqaPacking::Row row = packed_row(half);
      uint16_t* target = finished_tile().results[kWhich] + (item.row + row.token) * stride +
                         row.head * result.head_stride;
      if (is_part) {
        tile::store_row_unrounded<kSpec.adds_dq>(target, is_result(row), columns, sum, half,
                                                 factor[half]);
      } else {
        tile::store_row<L::kResultType>(target, is_result(row), columns, sum, half, factor[half]);
      }
    }
  }

  // Call after the finished tile's last `epilogue`.
  OF_DEVICE void hand_over_results() const {
    if constexpr (L::kStagesResults) {
      ptx::fence_async_shared();  // TMA will read what stmatrix wrote
      release_residents(tile_count_ - 1);
    }
  }

  // Call when the warp has started the finished tile's last addition to the sums of dq.
  OF_DEVICE void complete_additions() const {
    ptx::bulk_wait<0>();
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::barrier_arrive(shared_.tile_added[(tile_count_ - 1) % 2]);
  }

  // The address that a lane gives to ldmatrix or stmatrix for one step of its warp's rows.
  template <typename Tile>
  OF_DEVICE static uint32_t matrix_offset(int step) {
    return Tile::offset(warp_row() + tile::lane() % 16, 32 * step + tile::lane() / 16 * 16);
  }

  StreamedPipeline<kSpec, kQk> qk;
  StreamedPipeline<kSpec, kVdo> vdo;

 private:
  // Issues scores = resident * streamed^T for the block at the head of one stream.
  template <int kWhich>
  OF_DEVICE void issue_scores(float (&scores)[kSpec.columns / 2]) {
    using O = Operand<kSpec, kWhich>;
    using Product = ptx::Wgmma<kSpec.columns>;
    constexpr int kSteps = O::Resident::kRowSteps;
    // Where a buffer never changes, ptxas would keep every step's descriptor in registers for good.
    const uint32_t resident = resident_address(tile_count_) + O::kOffset + opaque_zero();
    const uint32_t streamed =
        stream<kWhich>().address(stream<kWhich>().stage()) + (O::kStages == 1 ? opaque_zero() : 0);
    ptx::wgmma_fence();
    OF_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t b = O::Streamed::along_rows(streamed, step);
      if constexpr (O::kInRegisters) {
        Product::template run<kSpec.dtype, false>(scores, operand<kWhich>().registers[step], b,
                                                  step != 0);
      } else {
        Product::template run<kSpec.dtype, false, false>(
            scores, O::Resident::along_rows(resident, step), b, step != 0);
      }
    }
    ptx::wgmma_commit();
  }

  // Issues sum += probs * streamed, or with `fresh` overwrites it.
  template <int kWhich, int kSize, int kSteps>
  OF_DEVICE void issue_sum(float (&sum)[kSize], uint32_t (&probs)[kSteps][4], uint32_t stage,
                           bool fresh) {
    using Streamed = typename Operand<kSpec, kWhich>::Streamed;
    const uint32_t streamed = stream<kWhich>().address(stage);
    pin_all(sum);
    pin_all(probs);
    ptx::wgmma_fence();
    OF_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t b =
          L::kFp8Pv ? Streamed::along_rows(streamed, step) : Streamed::down_columns(streamed, step);
      ptx::Wgmma<2 * kSize>::template run<L::kSumType, !L::kFp8Pv>(sum, probs[step], b,
                                                                   step != 0 || !fresh);
    }
    ptx::wgmma_commit();
  }

  template <int kWhich>
  OF_DEVICE auto& stream() {
    if constexpr (kWhich == 0) {
      return qk;
    } else {
      return vdo;
    }
  }

  template <int kWhich, int kSize>
  OF_DEVICE void stage_result(const float (&sum)[kSize], const float (&factor)[2]) const {
    using Result = typename L::template Result<kWhich>;
    const uint32_t address = resident_address(tile_count_ - 1) + L::result_offset(kWhich);
    const bool idle =
        kSpec.split_kv && warp_row() + ptx::fresh_lane() % 16 >= schedule_.packing.rows_in_use();
    OF_UNROLL
    for (int step = 0; step < kSize / 8; ++step) {
      uint32_t words[4];
      OF_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = 8 * step + 2 * word;
        words[word] = tile::pack_pair<L::kResultType>(sum[i] * factor[word % 2],
                                                      sum[i + 1] * factor[word % 2]);
      }
      ptx::store_matrices(
          idle ? ptx::shared_address(shared_.discarded) : address + matrix_offset<Result>(step),
          words);
    }
  }

  OF_DEVICE static int warp_row() { return ptx::thread_index() / 32 % 4 * 16; }

  // A zero that the compiler cannot see through, and that might change with each tile.
  OF_DEVICE uint32_t opaque_zero() const { return tile_count_ >> 31; }

  template <typename T>
  OF_DEVICE static uint32_t fold(const T& value) {
    if constexpr (std::is_array_v<T>) {
      uint32_t bits = 0;
      OF_UNROLL
      for (std::size_t i = 0; i < std::extent_v<T>; ++i) bits |= fold(value[i]);
      return bits;
    } else if constexpr (std::is_same_v<T, float>) {
      return ptx::bits_of(value);
    } else {
      return value;
    }
  }

  OF_DEVICE uint32_t resident_address(uint32_t tile_count) const {
    return operand_address<kSpec>(
        &shared_.resident[tile_count % kSpec.resident_stages][warpgroup_]);
  }

  template <int kWhich>
  OF_DEVICE auto& operand() {
    if constexpr (kWhich == 0) {
      return qk_operand_;
    } else {
      return vdo_operand_;
    }
  }

  template <typename O>
  OF_DEVICE void copy_to_registers(O& operand) const {
    if constexpr (O::kInRegisters) {
      const uint32_t address = resident_address(tile_count_) + O::kOffset;
      OF_UNROLL
      for (int step = 0; step < O::Resident::kRowSteps; ++step) {
        ptx::load_matrices(operand.registers[step],
                           address + matrix_offset<typename O::Resident>(step));
      }
      pin_all(operand.registers);
    }
  }

  OF_DEVICE void release_residents(uint32_t tile_count) const {
    ptx::sync_warp();
    if (ptx::elect_one()) {
      ptx::barrier_arrive(
          shared_.resident_pipeline[warpgroup_].empty[tile_count % kSpec.resident_stages]);
    }
  }

  const Schedule& schedule_;
  typename L::Shared& shared_;
  int warpgroup_;
  uint32_t tile_count_ = ~0U;  // one before the first
  Operand<kSpec, kQk> qk_operand_;
  Operand<kSpec, kVdo> vdo_operand_;
};

}  // namespace oneflash::sm90
