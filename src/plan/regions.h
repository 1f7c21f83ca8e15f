// A plan holds no real address, so it serves every call that differs only in those. The workspace
// and each of the call's arrays are regions, which are taken to start where no memory does.
#pragma once

#include <array>
#include <optional>

#include "core/problem.h"

namespace oneflash::plan {

struct Regions {
  static constexpr uint32_t kWorkspace = 0;
  static constexpr uint32_t kMost = 64;

  struct Address {
    uint32_t region;
    uintptr_t offset;  // modulo 2^64, since strides may be negative
  };

  static constexpr uintptr_t origin(uint32_t region) { return (kFirst + region) << kLog2Spacing; }

  static constexpr std::optional<Address> find(uintptr_t address) {
    const uintptr_t region = ((address + kReach) >> kLog2Spacing) - kFirst;
    if (region >= kMost) return std::nullopt;
    return Address{static_cast<uint32_t>(region), address - origin(region)};
  }

  uintptr_t real(const Address& address) const { return starts[address.region] + address.offset; }

  std::array<uintptr_t, kMost> starts{};

 private:
  static constexpr int kLog2Spacing = 54;
  static constexpr uintptr_t kReach = uintptr_t{1} << (kLog2Spacing - 1);  // to either side
  static constexpr uintptr_t kFirst = 256;
};

// Calls `visit(pointer)` for each pointer of a Problem.
template <typename AnyProblem, typename Visit>
void for_each_pointer(AnyProblem& p, Visit visit) {
  const auto each = [&](auto&... arrays) { (visit(arrays.data), ...); };
  each(p.q, p.k, p.v, p.qv, p.out, p.lse, p.sinks, p.mask, p.indices, p.dropout.rng_state);
  each(p.q_descale, p.k_descale, p.v_descale);
  const auto of_score_mod = [&](auto& mod) {
    if constexpr (requires { mod.data; }) visit(mod.data);
  };
#define OF_VISIT(field, feature, kind) of_score_mod(p.field);
  OF_SCORE_MODS(OF_VISIT)
#undef OF_VISIT
  each(p.queries.offsets, p.queries.used, p.keys.offsets, p.keys.used);
  auto& grad = p.grad;
  each(grad.dout, grad.dlse, grad.dq, grad.dk, grad.dv, grad.delta, grad.dsinks, grad.dbias);
  each(grad.row_factors, grad.mean_keys);
  each(p.tile_mask.tiles, p.tile_mask.key_lists);
  visit(p.tile_mask.entries);
  visit(p.tile_mask.bits);
  visit(p.tile_mask.quarters);
  each(p.cache.block_table, p.cache.batch_index, p.cache.leftpad);
  auto& append = p.append;
  each(append.k, append.v, append.layout.offsets, append.layout.used);
  each(append.cos, append.sin, append.positions);
}

// Moves the problem's arrays into regions, and returns where those really start. Of an address
// there remain its alignment, whether it is null, and for V whether it is K's.
Regions move_to_regions(Problem& problem);

}  // namespace oneflash::plan
