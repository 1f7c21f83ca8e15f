// Attention without tensor cores: operands of any type and layout pass through float32 panels.
#pragma once

#include "kernels/blockwise/backward.cuh"
#include "kernels/blockwise/forward.cuh"
#include "kernels/blockwise/max_scores.cuh"
#include "kernels/blockwise/tangent.cuh"
#include "kernels/simt/products.cuh"

namespace oneflash::simt {

template <KernelSpec kSpec>
using Engine = blockwise::PanelEngine<kSpec, Products>;

template <KernelSpec kSpec>
using Forward = blockwise::Forward<kSpec, Engine<kSpec>>;

template <KernelSpec kSpec>
using Backward = blockwise::Backward<kSpec, Engine<kSpec>>;

template <KernelSpec kSpec>
using Tangent = blockwise::Tangent<kSpec, Engine<kSpec>>;

template <KernelSpec kSpec>
using MaxScores = blockwise::MaxScores<kSpec, Products>;

}  // namespace oneflash::simt
