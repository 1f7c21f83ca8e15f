// Small kernels that each exercise a few instructions of src/kernels/ptx. They are compiled for the
// emulator and for real GPUs, and test_probes.py holds both to the same expected values.
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/matrix.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/signal.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace oneflash::probes {

struct Arguments {
  TensorMap map;
  const uint32_t* in;
  uint32_t* out;
  int32_t setting[8];
};

struct Shared {
  static constexpr int kWords = 8192;

  uint32_t words[kWords];
  uint64_t barriers[2];
};

template <int kThreadCount>
struct Probe {
  using Params = Arguments;
  struct Layout {
    static constexpr int kThreads = kThreadCount;
    static constexpr int kBlocksPerMultiprocessor = 1;
  };

  OF_DEVICE static Shared& shared() { return ptx::shared_memory<Shared>(); }
  OF_DEVICE static uint32_t address(int word) { return ptx::shared_address(shared().words + word); }

  template <typename T, int kCount>
  OF_DEVICE static void report(const Params& params, const T (&values)[kCount]) {
    const uint32_t thread = ptx::block_index() * kThreadCount + ptx::thread_index();
    OF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      reinterpret_cast<T*>(params.out)[thread * kCount + i] = values[i];
    }
  }
};

struct Lanes : Probe<64> {
  OF_DEVICE static void run(const Params& params) {
    const int thread = ptx::thread_index();
    const uint32_t value = params.in[thread];
    if (thread == 0) shared().words[0] = shared().words[1] = 0;
    ptx::sync_block();
    ptx::atomic_add(shared().words, value);
    ptx::atomic_add(reinterpret_cast<float*>(shared().words + 1), 0.5F);
    ptx::sync_block();
    const uint32_t results[] = {ptx::block_index(),
                                ptx::grid_size(),
                                ptx::shuffle(value, static_cast<int>(value % 32)),
                                ptx::shuffle_xor(value, 5),
                                ptx::ballot(value % 2 != 0),
                                ptx::any(thread == 40) ? 1U : 0U,
                                static_cast<uint32_t>(ptx::lowest_set_bit(value)),
                                ptx::permute_bytes(value, ~value, 0x6203),
                                shared().words[0],
                                shared().words[1],
                                address(0) % 1024};
    report(params, results);
  }
};

struct Math : Probe<256> {
  OF_DEVICE static void run(const Params& params) {
    const float x = ptx::float_of(params.in[2 * ptx::thread_index()]);
    const float y = ptx::float_of(params.in[2 * ptx::thread_index() + 1]);
    const float results[] = {ptx::exp2(x),
                             ptx::log2(x),
                             ptx::reciprocal(x),
                             ptx::max(x, y),
                             ptx::min(x, y),
                             ptx::abs(x),
                             ptx::fma(x, y, -ptx::multiply(x, y)),
                             ptx::unpack_f16(static_cast<uint16_t>(ptx::bits_of(x) >> 16)),
                             ptx::float_of(ptx::pack_f16(x, y)),
                             ptx::float_of(ptx::pack_bf16(x, y)),
                             ptx::float_of(ptx::spread_signs(ptx::bits_of(x), ptx::bits_of(y), 0)),
                             ptx::float_of(ptx::spread_signs(ptx::bits_of(x), ptx::bits_of(y), 1)),
                             ptx::tanh(x),
                             ptx::float_of(ptx::add_f16(ptx::bits_of(x), ptx::bits_of(y))),
                             ptx::float_of(ptx::add_bf16(ptx::bits_of(x), ptx::bits_of(y)))};
    report(params, results);
  }
};

struct WidenE4m3 : Probe<256> {
  OF_DEVICE static void run(const Params& params) {
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
    const uint32_t results[] = {
        ptx::widen_e4m3(static_cast<uint16_t>(params.in[ptx::thread_index()]))};
    report(params, results);
  }
};

// Rows of 16 bytes come in reversed, with every fifth left out.
struct LoadMatrices : Probe<32> {
  OF_DEVICE static void run(const Params& params) {
    const int lane = ptx::thread_index();
    ptx::prefetch_line(params.in + lane);
    if (lane % 2 == 0) {
      ptx::copy_async(address(4 * (31 - lane)), params.in + 4 * lane, lane % 5 != 0);
    } else {
      ptx::copy_async_once<true>(address(4 * (31 - lane)), params.in + 4 * lane, lane % 5 != 0);
    }
    ptx::copy_commit();
    ptx::copy_wait<0>();
    ptx::sync_warp();
    uint32_t plain[4];
    uint32_t turned[4];
    ptx::load_matrices(plain, address(4 * lane));
    ptx::load_matrices_transposed(turned, address(4 * lane));
    ptx::store_once(params.out + 8 * lane, plain);
    ptx::store_once(params.out + 8 * lane + 4, turned);
  }
};

template <DType kType>
struct Mma : Probe<32> {
  OF_DEVICE static void run(const Params& params) {
    const uint32_t* in = params.in + 10 * ptx::thread_index();
    const uint32_t a[4] = {in[0], in[1], in[2], in[3]};
    float d[4];
    for (int i = 0; i < 4; ++i) d[i] = ptx::float_of(in[6 + i]);
    ptx::mma<kType>(d, a, in[4], in[5]);
    report(params, d);
  }
};

// Every lane adds a 64-bit number to one sum, and raises one maximum.
struct Reductions : Probe<32> {
  OF_DEVICE static void run(const Params& params) {
    const uint32_t value = params.in[ptx::thread_index()];
    ptx::add_to_global(reinterpret_cast<int64_t*>(params.out), -int64_t{value} * 3);
    ptx::raise_in_global(params.out + 2, value);
  }
};

#if OF_PROBED_ARCHITECTURE >= 90

struct HopperLanes : Probe<32> {
  OF_DEVICE static void run(const Params& params) {
    const int lane = ptx::thread_index();
    const uint32_t* in = params.in + 4 * lane;
    const uint32_t registers[4] = {in[0], in[1], in[2], in[3]};
    ptx::store_matrices(address(4 * lane), registers);
    ptx::sync_warp();
    const uint32_t* row = shared().words + 4 * lane;
    const uint32_t results[] = {row[0],
                                row[1],
                                row[2],
                                row[3],
                                ptx::ballot(ptx::elect_one()),
                                ptx::pack_e4m3(ptx::float_of(in[0]), ptx::float_of(in[1]))};
    report(params, results);
  }
};

// Settings: the box's origin and its bytes. Reports shared memory as it lies.
struct LoadBox : Probe<32> {
  OF_DEVICE static void run(const Params& params) {
    const int32_t* setting = params.setting;
    const BoxOrigin origin{setting[0], setting[1], setting[2], setting[3], setting[4]};
    uint64_t& barrier = shared().barriers[0];
    if (ptx::thread_index() == 0) {
      ptx::barrier_init(barrier, 1);
      ptx::fence_async_shared();
      ptx::prefetch_map(params.map);
      ptx::prefetch_box(params.map, origin);
      ptx::barrier_arrive_expecting(barrier, setting[5]);
      ptx::load_box(address(0), params.map, origin, barrier, ptx::Eviction::kFirst);
    }
    ptx::sync_block();
    ptx::barrier_wait(barrier, 0);
    for (int i = ptx::thread_index(); i < setting[5] / 4; i += 32) {
      params.out[i] = shared().words[i];
    }
  }
};

// The input is shared memory's contents. Settings: the box's origin and its bytes.
struct StoreBox : Probe<32> {
  OF_DEVICE static void run(const Params& params) {
    const int32_t* setting = params.setting;
    for (int i = ptx::thread_index(); i < setting[5] / 4; i += 32) shared().words[i] = params.in[i];
    ptx::fence_async_shared();
    ptx::sync_block();
    if (ptx::thread_index() != 0) return;
    ptx::store_box(params.map, {setting[0], setting[1], setting[2], setting[3], setting[4]},
                   address(0));
    ptx::bulk_commit();
    ptx::bulk_wait_read<0>();
  }
};

// Tests both parities of a barrier for two arrivals, after none to four of them.
struct TestBarrier : Probe<32> {
  OF_DEVICE static void run(const Params& params) {
    if (ptx::thread_index() != 0) return;
    uint64_t& barrier = shared().barriers[0];
    ptx::barrier_init(barrier, 2);
    for (int arrivals = 0; arrivals < 5; ++arrivals) {
      for (int parity = 0; parity < 2; ++parity) {
        params.out[2 * arrivals + parity] = ptx::barrier_test(barrier, parity) ? 1 : 0;
      }
      ptx::barrier_arrive(barrier);
    }
  }
};

// One warpgroup hands rows of numbers to another through a single buffer, which adds them to the
// output with bulk reductions.
struct Pipeline : Probe<384> {
  static constexpr int kRounds = 5;
  static constexpr int kRow = 128;

  OF_DEVICE static void run(const Params& params) {
    auto& [filled, drained] = shared().barriers;
    const int thread = ptx::thread_index() % kRow;
    const int role = ptx::thread_index() / kRow;
    if (ptx::thread_index() == 0) {
      ptx::barrier_init(filled, kRow);
      ptx::barrier_init(drained, 1);
    }
    ptx::sync_block();
    if (role == 0) {
      ptx::shrink_registers<40>();
      for (int round = 0; round < kRounds; ++round) {
        ptx::barrier_wait(drained, round % 2 ^ 1);
        shared().words[thread] = params.in[round * kRow + thread];
        ptx::fence_async_shared();
        ptx::barrier_arrive(filled);
      }
    } else if (role == 1) {
      ptx::grow_registers<232>();
      for (int round = 0; round < kRounds && thread == 0; ++round) {
        ptx::barrier_wait(filled, round % 2);
        ptx::bulk_add(reinterpret_cast<float*>(params.out), address(0), 4 * kRow);
        ptx::bulk_commit();
        ptx::bulk_wait_read<0>();
        ptx::barrier_arrive(drained);
      }
      ptx::sync_warp();
      ptx::named_arrive(1, 2 * kRow);
    } else {
      ptx::grow_registers<232>();
      ptx::named_sync(1, 2 * kRow);
      ptx::add_to_global(reinterpret_cast<float*>(params.out) + kRow + thread,
                         ptx::float_of(shared().words[thread]));
      ptx::add_pair_to_global(reinterpret_cast<float*>(params.out) + 2 * kRow + thread / 2 * 2,
                              1.0F, ptx::float_of(shared().words[thread]));
      ptx::add_four_to_global(reinterpret_cast<float*>(params.out) + 3 * kRow + thread / 4 * 4,
                              1.0F, 2.0F, 3.0F, ptx::float_of(shared().words[thread]));
    }
  }
};

// Each block of a cluster sends its input to the other twice, through one buffer.
struct Exchange : Probe<32> {
  OF_DEVICE static void run(const Params& params) {
    auto& [filled, drained] = shared().barriers;
    const int lane = ptx::thread_index();
    const uint32_t other = ptx::cluster_rank() ^ 1;
    if (lane == 0) {
      ptx::barrier_init(filled, 1);
      ptx::barrier_init(drained, 32);
    }
    ptx::sync_cluster();
    const uint32_t own = params.in[32 * ptx::block_index() + lane];
    uint32_t seen[5] = {ptx::cluster_rank(), ptx::address_in_block(0, address(0)) >> 18,
                        ptx::address_in_block(other, address(0)) ^ address(0)};
    for (uint32_t round = 0; round < 2; ++round) {
      ptx::barrier_wait(drained, round ^ 1);
      ptx::send_to(other, address(4 * lane), {own, 0, 0, round}, filled);
      if (lane == 0) ptx::barrier_arrive_expecting(filled, 32 * 16);
      ptx::barrier_wait(filled, round);
      seen[3 + round] = shared().words[4 * lane] + shared().words[4 * lane + 3];
      ptx::barrier_arrive_in(other, drained);
    }
    ptx::sync_cluster();
    report(params, seen);
  }
};

// Each block of a cluster loads one box of 1024 bytes for both, and reports its shared memory.
struct Multicast : Probe<32> {
  OF_DEVICE static void run(const Params& params) {
    const auto rank = static_cast<int32_t>(ptx::cluster_rank());
    uint64_t& barrier = shared().barriers[0];
    if (ptx::thread_index() == 0) {
      ptx::barrier_init(barrier, 1);
      ptx::fence_async_shared();
    }
    ptx::sync_cluster();
    if (ptx::thread_index() == 0) {
      ptx::barrier_arrive_expecting(barrier, 2048);
      ptx::multicast_box(address(256 * rank), params.map, {0, 8 * rank, 0, 0, 0}, barrier);
    }
    ptx::barrier_wait(barrier, 0);
    for (int i = ptx::thread_index(); i < 512; i += 32) {
      params.out[512 * rank + i] = shared().words[i];
    }
    ptx::sync_cluster();
  }
};

// Three warps work on a row in turn, told by a counter: one writes it, the next adds to it in bulk,
// and the last copies it.
struct Counter : Probe<96> {
  OF_DEVICE static void run(const Params& params) {
    const int lane = ptx::fresh_lane();
    const uint32_t turn = ptx::thread_index() / 32;
    uint32_t* const counter = params.out + 64;
    while (ptx::any(ptx::read_count(counter) < turn)) ptx::pause();
    if (turn == 0) {
      params.out[lane] = params.in[lane];
      ptx::fence_async_global();
    } else if (turn == 1) {
      shared().words[lane] = params.in[32 + lane];
      ptx::fence_async_shared();
      ptx::sync_warp();
      if (lane == 0) {
        ptx::bulk_add(reinterpret_cast<float*>(params.out), address(0), 4 * 32);
        ptx::bulk_commit();
        ptx::bulk_wait<0>();
      }
    } else {
      ptx::prefetch_bytes(params.out, 4 * 32);
      params.out[32 + lane] = params.out[lane];
    }
    ptx::sync_warp();
    if (lane == 0) ptx::count_up(counter);
  }
};

// The input is shared memory's contents, then each thread's A. Settings: the high and low words of
// A's descriptor and of B's. The product is taken twice, the second time accumulating.
template <DType kType, bool kRegisters, bool kTransposeA, bool kTransposeB>
struct Wgmma : Probe<128> {
  static constexpr int kColumns = 96;

  OF_DEVICE static void run(const Params& params) {
    const int thread = ptx::thread_index();
    for (int i = thread; i < Shared::kWords; i += 128) shared().words[i] = params.in[i];
    ptx::fence_async_shared();
    ptx::sync_block();
    const auto descriptor = [&](int first) {
      return (uint64_t{static_cast<uint32_t>(params.setting[first])} << 32) +
             params.setting[first + 1] + address(0) / 16;
    };
    const uint32_t* in = params.in + Shared::kWords + 4 * thread;
    const uint32_t a[4] = {in[0], in[1], in[2], in[3]};
    float d[kColumns / 2];
    OF_UNROLL
    for (float& value : d) ptx::pin(value = kNaN);
    ptx::wgmma_fence();
    OF_UNROLL
    for (int step = 0; step < 2; ++step) {
      using Product = ptx::Wgmma<kColumns>;
      if constexpr (kRegisters) {
        Product::run<kType, kTransposeB>(d, a, descriptor(2), step != 0);
      } else {
        Product::run<kType, kTransposeA, kTransposeB>(d, descriptor(0), descriptor(2), step != 0);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    OF_UNROLL
    for (float& value : d) ptx::pin(value);
    report(params, d);
  }
};

#endif

#define OF_PROBE(name, ...)          \
  using Kernel_##name = __VA_ARGS__; \
  OF_DEFINE_KERNEL(name, Kernel_##name)

OF_PROBE(lanes, Lanes)
OF_PROBE(math, Math)
OF_PROBE(reductions, Reductions)
OF_PROBE(widen_e4m3, WidenE4m3)
#if OF_PROBED_ARCHITECTURE >= 75
OF_PROBE(load_matrices, LoadMatrices)
OF_PROBE(mma_float16, Mma<DType::kF16>)
#endif
#if OF_PROBED_ARCHITECTURE >= 80
OF_PROBE(mma_bfloat16, Mma<DType::kBF16>)
OF_PROBE(mma_float32, Mma<DType::kF32>)
#endif
#if OF_PROBED_ARCHITECTURE >= 90
OF_PROBE(hopper_lanes, HopperLanes)
OF_PROBE(load_box, LoadBox)
OF_PROBE(store_box, StoreBox)
OF_PROBE(test_barrier, TestBarrier)
OF_PROBE(pipeline, Pipeline)
OF_PROBE(counter, Counter)
OF_PROBE(exchange, Exchange)
OF_PROBE(multicast, Multicast)
OF_PROBE(wgmma_plain, Wgmma<DType::kBF16, false, false, false>)
OF_PROBE(wgmma_transposed, Wgmma<DType::kF16, false, true, true>)
OF_PROBE(wgmma_registers, Wgmma<DType::kBF16, true, false, true>)
OF_PROBE(wgmma_fp8, Wgmma<DType::kE4M3, true, false, false>)
#endif

}  // namespace oneflash::probes
