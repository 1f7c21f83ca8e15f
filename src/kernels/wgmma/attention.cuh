// The blockwise kernels on Hopper's tensor cores.
#pragma once

#include "kernels/blockwise/forward.cuh"
#include "kernels/blockwise/tangent.cuh"
#include "kernels/wgmma/products.cuh"

namespace oneflash::wgmma {

template <KernelSpec kSpec>
using Engine = blockwise::ResidentEngine<kSpec, Products<kSpec.dtype>>;

template <KernelSpec kSpec>
using Forward = blockwise::Forward<kSpec, Engine<kSpec>>;

template <KernelSpec kSpec>
using Tangent = blockwise::Tangent<kSpec, Engine<kSpec>>;

}  // namespace oneflash::wgmma
