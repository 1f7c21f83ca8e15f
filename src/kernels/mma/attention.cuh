// The blockwise kernels on tensor cores. Those for wide heads take their operands in panels.
#pragma once

#include "kernels/blockwise/backward.cuh"
#include "kernels/blockwise/forward.cuh"
#include "kernels/blockwise/max_scores.cuh"
#include "kernels/blockwise/tangent.cuh"
#include "kernels/mma/products.cuh"

namespace oneflash::mma {

template <KernelSpec kSpec>
using Forward = blockwise::Forward<kSpec, blockwise::ResidentEngine<kSpec, Products<kSpec.dtype>>>;

template <KernelSpec kSpec>
using Backward =
    blockwise::Backward<kSpec, blockwise::ResidentEngine<kSpec, Products<kSpec.dtype>>>;

template <KernelSpec kSpec>
using WideForward = blockwise::Forward<kSpec, blockwise::PanelEngine<kSpec, Products<kSpec.dtype>>>;

template <KernelSpec kSpec>
using WideBackward =
    blockwise::Backward<kSpec, blockwise::PanelEngine<kSpec, Products<kSpec.dtype>>>;

template <KernelSpec kSpec>
using Tangent = blockwise::Tangent<kSpec, blockwise::ResidentEngine<kSpec, Products<kSpec.dtype>>>;

template <KernelSpec kSpec>
using WideTangent = blockwise::Tangent<kSpec, blockwise::PanelEngine<kSpec, Products<kSpec.dtype>>>;

template <KernelSpec kSpec>
using MaxScores = blockwise::MaxScores<kSpec, Products<kSpec.dtype>>;

}  // namespace oneflash::mma
