// See RotaryProblem.
#pragma once

#include "kernels/common/grid.cuh"
#include "kernels/layers/eight.cuh"
#include "kernels/layers/layout.h"

namespace oneflash::layers {

template <KernelSpec kSpec>
struct Rotary {
  using Layout = RotaryLayout<kSpec>;
  using Params = RotaryParams;

  OF_DEVICE static void run(const Params& params) {
    if (common::grid_thread() >= params.count) return;
    const RotaryProblem& problem = params.problem;
    const auto index = static_cast<int32_t>(common::grid_thread());
    const int32_t vector = params.pieces.quotient(index);
    const int32_t token = params.heads.quotient(vector);
    const common::VectorPlace place{params.rows.quotient(token), params.rows.remainder(token),
                                    params.heads.remainder(vector)};
    const int32_t pair = 8 * params.pieces.remainder(index);
    const bool turns = pair < problem.pairs;

    int32_t columns[2];
    Range present[2];
    Eight loaded[2];
    OF_UNROLL
    for (int n = 0; n < 2; ++n) {
      if (turns && problem.interleaved == 0) {
        columns[n] = pair + n * problem.pairs;
        present[n] = within_row(pair, problem.pairs);
      } else {
        columns[n] = 2 * (turns ? pair : pair - round_up(problem.pairs, 8) + problem.pairs) + 8 * n;
        present[n] = within_row(columns[n], turns ? 2 * problem.pairs : problem.dim);
      }
      loaded[n] = Eight::load(problem.x, place.in(problem.x) + columns[n], present[n]);
    }
    Values cos;
    Values sin;
    const bool has_angles = turns && read_angles(problem, place, pair, cos, sin);
    Values values[2];
    for (int n = 0; n < 2; ++n) loaded[n].unpack(problem.x.dtype, values[n]);
    if (has_angles && problem.interleaved != 0) {
      OF_UNROLL
      for (int i = 0; i < 8; ++i) {
        turn(values[i / 4][2 * i % 8], values[i / 4][2 * i % 8 + 1], cos[i], sin[i]);
      }
    } else if (has_angles) {
      OF_UNROLL
      for (int i = 0; i < 8; ++i) turn(values[0][i], values[1][i], cos[i], sin[i]);
    }
    OF_UNROLL
    for (int n = 0; n < 2; ++n) {
      Eight::write(problem.out, place.in(problem.out) + columns[n], present[n], values[n]);
    }
  }

 private:
  OF_DEVICE static void turn(float& a, float& b, float cos, float sin) {
    const float turned = a * cos - b * sin;
    b = a * sin + b * cos;
    a = turned;
  }

  // Returns false for a row of no sequence.
  OF_DEVICE static bool read_angles(const RotaryProblem& problem, const common::VectorPlace& place,
                                    int32_t pair, Values& cos, Values& sin) {
    int32_t sequence = place.entry;
    int64_t position = int64_t{place.row} + problem.offset;
    if (const IndexArray& starts = problem.cu_seqlens; starts.present()) {
      if (place.row < starts(0) || place.row >= starts(problem.sequences)) return false;
      sequence = sequence_at({.offsets = starts}, problem.sequences, 0, place.row);
      position -= starts(sequence);
    }
    if (problem.offsets.present()) position += problem.offsets(sequence);
    const bool known = position >= 0 && position < problem.positions;
    const Range present = within_row(pair, known ? problem.pairs : 0);
    const int64_t row = known ? position : 0;
    const Eight cosines = Eight::load(problem.cos, row * problem.cos.row_stride + pair, present);
    Eight::read(problem.sin, row * problem.sin.row_stride + pair, present, sin);
    cosines.unpack(problem.cos.dtype, cos);
    for (float& each : sin) each *= known ? problem.direction : kNaN;
    return true;
  }
};

}  // namespace oneflash::layers
