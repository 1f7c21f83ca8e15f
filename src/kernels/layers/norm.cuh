// See NormProblem. Thread blocks are persistent, and load their next rows while they finish these.
#pragma once

#include "core/dropout.h"
#include "kernels/common/grid.cuh"
#include "kernels/layers/eight.cuh"
#include "kernels/layers/layout.h"
#include "kernels/ptx/barrier.cuh"

namespace oneflash::layers {

// A thread's part in the rows that it takes: two eights of each.
template <typename Shared>
class RowShare {
 public:
  static constexpr int kEights = NormParams::kLaneColumns / 8;

  OF_DEVICE explicit RowShare(const NormParams& params)
      : params_(params),
        place_(ptx::thread_index() / params.lanes),
        column_(8 * (ptx::thread_index() - place_ * params.lanes)) {
    const int32_t places = NormParams::kThreads / params.lanes;
    first_row_ = static_cast<int32_t>(ptx::block_index()) * places + place_;
    if (place_ >= places || first_row_ >= params.row_step) first_row_ = kIdle;
    if (params.dropout.active()) stream_ = DropoutStream::of(params.dropout, 0, 0);
  }

  // Calls `take(row)` equally often in a warp's threads, if need be with rows past the end. The
  // kernels are short of instruction slots, so a warp that has no row takes none.
  template <typename Take>
  OF_DEVICE void for_each_row(Take take) const {
    OF_NO_UNROLL
    for (int32_t row = first_row_; ptx::any(has(row)); row = after(row)) take(row);
  }

  OF_DEVICE int32_t first_row() const { return first_row_; }
  OF_DEVICE int32_t after(int32_t row) const {
    return min_of(row, kIdle - params_.row_step) + params_.row_step;
  }
  OF_DEVICE bool has(int32_t row) const { return row < params_.problem.rows; }
  OF_DEVICE bool leads(int32_t row) const { return has(row) && column_ == 0; }
  OF_DEVICE int32_t column(int n) const { return column_ + n * 8 * params_.lanes; }
  OF_DEVICE Range present(int32_t row, int n) const {
    return {0, has(row) ? params_.problem.columns - column(n) : 0};
  }

  OF_DEVICE Eight load(const Tensor& tensor, int32_t row, int n) const {
    return Eight::load(tensor, row * tensor.row_stride + column(n), present(row, n));
  }
  OF_DEVICE void write(const Tensor& tensor, int32_t row, int n, const Values& values) const {
    Eight::write(tensor, row * tensor.row_stride + column(n), present(row, n), values);
  }

  OF_DEVICE void read_weights(int32_t row, int n, Values& weights) const {
    load(params_.problem.weight, row, n).unpack(params_.problem.weight.dtype, weights);
    for (float& each : weights) each += params_.problem.weight_shift;
  }

  // Applies rowscale and dropout, to x or to its gradient.
  OF_DEVICE void scale_and_drop(int32_t row, int n, Values& values) const {
    const NormProblem& problem = params_.problem;
    if (problem.rowscale.present() && has(row)) {
      const float scale = tile::load_element(problem.rowscale, row * problem.rowscale.row_stride);
      for (float& each : values) each *= scale;
    }
    if (!params_.dropout.active()) return;
    const DropoutStream::Row bits = stream_.row(row, column(n));
    const DropoutBlock blocks[2] = {bits.block(0), bits.block(1)};
    const auto keeps = [&](int i) {
      return blocks[i / 4].keeps(i / 2 % 2, i % 2, params_.dropout.threshold);
    };
    OF_UNROLL
    for (int i = 0; i < 8; ++i) values[i] *= keeps(i) ? params_.dropout.keep_scale : 0.0F;
    if (!problem.keep.present()) return;
    OF_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (present(row, n).contains(i)) problem.keep.at<bool>(0, row, 0)[column(n) + i] = keeps(i);
    }
  }

  // From each thread's sums to the row's means. All the warps of the row take part.
  template <int kCount>
  OF_DEVICE void average(float (&sums)[kCount]) {
    for (float& sum : sums) sum = common::sum_lanes(sum, min_of(params_.lanes, 32));
    if (params_.lanes > 32) {
      auto& of_warps = ptx::shared_memory<Shared>().sums[round_ ^= 1];
      for (int i = 0; i < kCount && tile::lane() == 0; ++i) {
        of_warps[ptx::thread_index() / 32][i] = sums[i];
      }
      ptx::named_sync(1 + place_, params_.lanes);
      const int32_t warps = params_.lanes / 32;
      const bool counts = tile::lane() % 16 < warps;
      for (int i = 0; i < kCount; ++i) {
        sums[i] = common::sum_lanes(counts ? of_warps[place_ * warps + tile::lane() % 16][i] : 0.0F,
                                    NormParams::kThreads / 32);
      }
    }
    for (float& sum : sums) sum /= static_cast<float>(params_.problem.columns);
  }

 private:
  static constexpr int32_t kIdle = INT32_MAX;

  const NormParams& params_;
  int32_t place_;  // among the thread block's rows
  int32_t column_;
  int32_t first_row_;
  int32_t round_ = 0;
  DropoutStream stream_{};
};

template <KernelSpec kSpec>
struct Norm {
  using Layout = NormLayout<kSpec>;
  using Params = NormParams;

  OF_DEVICE static void run(const Params& params) {
    const NormProblem& problem = params.problem;
    Share share(params);
    Eight x[kEights];
    for (int n = 0; n < kEights; ++n) x[n] = share.load(problem.x, share.first_row(), n);
    share.for_each_row([&](int32_t row) {
      Values total[kEights];
      add_up(problem, share, row, x, total);
      OF_UNROLL
      for (int n = 0; n < kEights; ++n) x[n] = share.load(problem.x, share.after(row), n);
      normalise(problem, share, row, total);
    });
  }

 private:
  using Share = RowShare<typename Layout::Shared>;
  static constexpr int kEights = Share::kEights;

  OF_DEVICE static void add_up(const NormProblem& problem, const Share& share, int32_t row,
                               const Eight (&x)[kEights], Values (&total)[kEights]) {
    Eight residual[kEights];
    OF_UNROLL
    for (int n = 0; n < kEights; ++n) residual[n] = share.load(problem.residual, row, n);
    OF_UNROLL
    for (int n = 0; n < kEights; ++n) {
      x[n].unpack(problem.x.dtype, total[n]);
      share.scale_and_drop(row, n, total[n]);
      if (problem.residual.present()) {
        Values added;
        residual[n].unpack(problem.residual.dtype, added);
        OF_UNROLL
        for (int i = 0; i < 8; ++i) total[n][i] += added[i];
      }
      share.write(problem.total, row, n, total[n]);
    }
  }

  OF_DEVICE static void normalise(const NormProblem& problem, Share& share, int32_t row,
                                  Values (&total)[kEights]) {
    float mean[1] = {};
    if (problem.is_rms == 0) {
      OF_UNROLL
      for (int i = 0; i < 8 * kEights; ++i) mean[0] += total[i / 8][i % 8];
      share.average(mean);
      OF_UNROLL
      for (int i = 0; i < 8 * kEights; ++i) {
        total[i / 8][i % 8] -= i % 8 < share.present(row, i / 8).end ? mean[0] : 0.0F;
      }
    }
    float variance[1] = {};
    OF_UNROLL
    for (int i = 0; i < 8 * kEights; ++i) variance[0] += total[i / 8][i % 8] * total[i / 8][i % 8];
    share.average(variance);
    const float rstd = ptx::exp2(-0.5F * ptx::log2(variance[0] + problem.eps));
    if (problem.stats.present() && share.leads(row)) {
      problem.stats.at<float>(0, row, 0)[0] = mean[0];
      problem.stats.at<float>(0, row, 0)[1] = rstd;
    }
    OF_UNROLL
    for (int n = 0; n < kEights; ++n) {
      Values terms;
      share.read_weights(row, n, terms);
      OF_UNROLL
      for (int i = 0; i < 8; ++i) total[n][i] *= rstd * terms[i];
      if (problem.bias.present()) {
        share.load(problem.bias, row, n).unpack(problem.bias.dtype, terms);
        OF_UNROLL
        for (int i = 0; i < 8; ++i) total[n][i] += terms[i];
      }
      share.write(problem.out, row, n, total[n]);
    }
  }
};

// With normal = (total - mean) * rstd and g = dout * weight, total's gradient is
//   rstd * (g - mean(g) - normal * mean(g * normal)) + dtotal
// RMS norm lacks mean(g).
template <KernelSpec kSpec>
struct NormBackward {
  using Layout = NormBackwardLayout<kSpec>;
  using Params = NormParams;

  OF_DEVICE static void run(const Params& params) {
    const NormProblem& problem = params.problem;
    Share share(params);
    Values dweight[kEights] = {};
    for (int i = 0; i < 8 * kEights; ++i) dbias(i) = 0.0F;
    Inputs inputs = Inputs::load(problem, share, share.first_row());
    share.for_each_row([&](int32_t row) {
      Row terms = take_terms(problem, share, row, inputs, dweight);
      inputs = Inputs::load(problem, share, share.after(row));
      finish(problem, share, row, terms);
    });
    OF_UNROLL
    for (int n = 0; n < kEights; ++n) {
      share.write(problem.dweight, share.first_row(), n, dweight[n]);
      OF_UNROLL
      for (int i = 0; i < 8; ++i) dweight[n][i] = dbias(8 * n + i);
      share.write(problem.dbias, share.first_row(), n, dweight[n]);
    }
  }

 private:
  using Share = RowShare<typename Layout::Shared>;
  static constexpr int kEights = Share::kEights;

  struct Inputs {
    Eight total[kEights];
    Eight dout[kEights];
    float mean;
    float rstd;

    OF_DEVICE static Inputs load(const NormProblem& problem, const Share& share, int32_t row) {
      Inputs inputs{};
      OF_UNROLL
      for (int n = 0; n < kEights; ++n) {
        inputs.total[n] = share.load(problem.total, row, n);
        inputs.dout[n] = share.load(problem.out, row, n);
      }
      if (share.has(row)) {
        inputs.mean = problem.stats.at<const float>(0, row, 0)[0];
        inputs.rstd = problem.stats.at<const float>(0, row, 0)[1];
      }
      return inputs;
    }
  };

  struct Row {
    Values normal[kEights];
    Values g[kEights];
    float rstd;
    float sums[2];  // of g * normal, and of g
  };

  // The registers have no room for these.
  OF_DEVICE static float& dbias(int index) {
    return ptx::shared_memory<typename Layout::Shared>().dbias[index][ptx::thread_index()];
  }

  OF_DEVICE static Row take_terms(const NormProblem& problem, const Share& share, int32_t row,
                                  const Inputs& inputs, Values (&dweight)[kEights]) {
    Row terms{.rstd = inputs.rstd};
    OF_UNROLL
    for (int n = 0; n < kEights; ++n) {
      Values& normal = terms.normal[n];
      Values& g = terms.g[n];
      Values weights;
      share.read_weights(row, n, weights);
      inputs.total[n].unpack(problem.total.dtype, normal);
      inputs.dout[n].unpack(problem.out.dtype, g);
      if (problem.dbias.present()) {
        OF_UNROLL
        for (int i = 0; i < 8; ++i) dbias(8 * n + i) += g[i];
      }
      OF_UNROLL
      for (int i = 0; i < 8; ++i) {
        normal[i] = (normal[i] - inputs.mean) * inputs.rstd;
        dweight[n][i] += g[i] * normal[i];
        g[i] *= weights[i];
        terms.sums[0] += g[i] * normal[i];
        terms.sums[1] += g[i];
      }
    }
    return terms;
  }

  OF_DEVICE static void finish(const NormProblem& problem, Share& share, int32_t row, Row& terms) {
    share.average(terms.sums);
    const float mean = problem.is_rms != 0 ? 0.0F : terms.sums[1];
    OF_UNROLL
    for (int i = 0; i < 8 * kEights; ++i) {
      float& g = terms.g[i / 8][i % 8];
      g = terms.rstd * (g - mean - terms.normal[i / 8][i % 8] * terms.sums[0]);
    }
    Eight dtotal[kEights];
    OF_UNROLL
    for (int n = 0; n < kEights; ++n) dtotal[n] = share.load(problem.dtotal, row, n);
    OF_UNROLL
    for (int n = 0; n < kEights; ++n) {
      if (problem.dtotal.present()) {
        Values added;
        dtotal[n].unpack(problem.dtotal.dtype, added);
        OF_UNROLL
        for (int i = 0; i < 8; ++i) terms.g[n][i] += added[i];
      }
      share.write(problem.residual, row, n, terms.g[n]);
      share.scale_and_drop(row, n, terms.g[n]);
      share.write(problem.x, row, n, terms.g[n]);
    }
  }
};

}  // namespace oneflash::layers
