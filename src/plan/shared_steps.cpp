#include "plan/shared_steps.h"

#include <bit>

#include "core/error.h"
#include "core/mean_key.h"
#include "plan/cost.h"
#include "plan/select.h"

namespace oneflash::plan {
namespace {

constexpr int kThreads = DefaultLayout::kThreads;
constexpr int kWarps = kThreads / 32;

Problem with_padding_hidden(Builder& builder, const Problem& problem) {
  Extents extents = score_extents(problem, problem.bias);
  if (!problem.bias_is_per_key() || extents.columns <= kMaskTile || has_index_arrays(problem) ||
      problem.tile_mask.tiles.present() || problem.grad.dbias.present()) {
    return problem;
  }
  extents.columns = ceil_div(extents.columns, kMaskTile);
  Problem tiled = problem;
  tiled.tile_mask.tiles = allocate_tensor(builder, DType::kI32, extents);
  builder.launch(builder.helper("padding_tiles"),
                 builder.strided_grid(extents.vectors() * extents.columns, kWarps),
                 common::PaddingTilesParams{problem.bias, extents, problem.keys.longest,
                                            !problem.window.bounded(),
                                            static_cast<int32_t*>(tiled.tile_mask.tiles.data)},
                 Dependency::kPdl);
  return tiled;
}

common::MeanKeyParams plan_mean_keys(Builder& builder, Problem& problem) {
  if (!problem.subtracts_mean_key) return {};
  const Extents extents{problem.batch, 1, problem.kv_heads, round_up(problem.head_dim, 8)};
  problem.grad.mean_keys = allocate_tensor(builder, problem.k.dtype, extents);
  const uint32_t eights = extents.columns / 8;
  const uint32_t across = min_of(std::bit_ceil(eights), 32U);
  const auto parts = static_cast<int32_t>(ceil_div(eights, across));
  // The ways decide the order of the sums, which with num_splits == 1 may not follow the batch.
  const uint32_t wanted =
      problem.num_splits == 1 ? 32 : KeySample::count_among(problem.keys.longest) / 16;
  return {static_cast<int32_t>(extents.vectors() * parts),
          Divisor(parts),
          Divisor(extents.heads),
          std::countr_zero(across),
          std::countr_zero(std::bit_ceil(clamp_to(wanted, 1U, 32 / across))),
          is_aligned(problem.k, problem.head_dim)};
}

}  // namespace

Tensor allocate_tensor(Builder& builder, DType dtype, const Extents& extents) {
  const int64_t row_stride = int64_t{extents.heads} * extents.columns;
  const auto stride = [](int32_t extent, int64_t value) { return extent == 1 ? 0 : value; };
  return {builder.allocate<uint8_t>(extents.vectors() * extents.columns * bytes_of(dtype)),
          stride(extents.entries, extents.rows * row_stride),
          stride(extents.rows, row_stride),
          stride(extents.heads, extents.columns),
          stride(extents.columns, 1),
          dtype};
}

Tensor allocate_statistic(Builder& builder, const Problem& problem) {
  const RowLayout& layout = problem.queries;
  const int64_t entry_floats = int64_t{problem.heads} * layout.rows;
  return {builder.allocate<float>(layout.entries * entry_floats),
          layout.packed() ? 0 : entry_floats,
          1,
          layout.rows,
          0,
          DType::kF32};
}

bool is_aligned(const Tensor& tensor, int32_t columns) {
  const int64_t piece = 16 / bytes_of(tensor.dtype);
  const int64_t strides = tensor.batch_stride | tensor.row_stride | tensor.head_stride;
  return tensor.column_stride == 1 && strides >= 0 && (strides | columns) % piece == 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
}

void copy_tensor(Builder& builder, const Tensor& source, const Tensor& destination,
                 const Extents& extents, int32_t source_columns) {
  const common::CopyParams params{source, destination, extents, source_columns};
  const bool converts = source.dtype == DType::kF32 && bytes_of(destination.dtype) == 2;
  // With 16 bytes a piece, a stride of float32 could be half of the kernel's eight elements.
  const int64_t strides =
      source.batch_stride | source.row_stride | source.head_stride | source_columns;
  if (converts && source_columns == extents.columns && strides % 8 == 0 &&
      is_aligned(source, source_columns) && is_aligned(destination, source_columns)) {
    constexpr int kVectorsPerBlock = kThreads / common::CopyParams::kConvertingLanes;
    builder.launch(builder.helper("convert"),
                   builder.strided_grid(extents.vectors(), kVectorsPerBlock), params,
                   Dependency::kPdl);
  } else {
    builder.launch(builder.helper("copy"), builder.strided_grid(extents.vectors(), kWarps), params);
  }
}

bool has_index_arrays(const Problem& problem) {
  return is_ragged(problem.queries) || is_ragged(problem.keys) ||
         problem.cache.batch_index.present() || problem.cache.leftpad.present() ||
         problem.cache.paged();
}

Schedule order_tiles(const Chip& chip, const Problem& problem, const TileOrder& order) {
  const bool by_keys = order.rows_are_keys;
  const RowLayout& layout = by_keys ? problem.keys : problem.queries;
  const int32_t heads = by_keys ? problem.kv_heads : problem.heads / order.packed_heads;
  int64_t slots = int64_t{problem.batch} * ceil_div(layout.longest, order.tile_rows);
  if (layout.packed()) {
    const int64_t whole_tiles = layout.rows / order.tile_rows;
    slots = min_of(slots, whole_tiles + min_of(problem.batch, layout.rows));
  }
  if (slots * heads > kMaxWorkItems) {
    fail(ONEFLASH_UNSUPPORTED, "the call has ", slots * heads, " tiles (batch x heads x length / ",
         order.tile_rows, "), but a GPU call takes at most ", kMaxWorkItems, ": split the batch");
  }

  const bool uneven =
      has_index_arrays(problem) || problem.window.bounded() || problem.tile_mask.tiles.present();
  return {order.tile_rows,
          heads,
          by_keys ? 1 : problem.group / order.packed_heads,
          uneven ? rows_that_fit_l2(chip, problem) : 0,
          by_keys,
          order.row_step != 0 ? order.row_step : order.tile_rows,
          static_cast<uint32_t>(slots),
          nullptr,
          nullptr,
          nullptr,
          GqaPacking::of(order.packed_heads)};
}

DenseOrder dense_order_of(const Problem& problem, const Schedule& schedule) {
  if (has_index_arrays(problem) || problem.append.present()) return {};
  return DenseOrder::of(problem, schedule);
}

Problem append_to_cache(Builder& builder, const Problem& problem) {
  if (!problem.append.present()) return problem;
  common::AppendParams params{problem};
  if (problem.finds_max_scores) params.problem.append.layout.entries = 0;  // they are there already
  int64_t vectors = extents_of(params.problem.append.layout, problem.kv_heads, 1).vectors();
  Problem rotated = problem;
  if (problem.append.rotary_dim != 0) {
    const Extents extents = extents_of(problem.queries, problem.heads, problem.head_dim);
    rotated.q = params.rotated_q = allocate_tensor(builder, problem.q.dtype, extents);
    vectors += extents.vectors();
  }
  if (problem.batch == 0) vectors = 0;
  builder.launch(builder.helper("append"), builder.strided_grid(vectors, kWarps), params);
  return rotated;
}

Extents score_extents(const Problem& problem, const Tensor& tensor) {
  return {tensor.batch_stride != 0 ? problem.batch : min_of(problem.batch, 1),
          tensor.row_stride != 0 ? problem.queries.longest : min_of(problem.queries.longest, 1),
          tensor.head_stride != 0 ? problem.heads : 1,
          tensor.column_stride != 0 ? problem.keys.longest : min_of(problem.keys.longest, 1)};
}

Problem with_mask_in_tiles(Builder& builder, const Problem& problem) {
  if (problem.indices.present()) return problem;
  if (!problem.mask.present()) return with_padding_hidden(builder, problem);
  Extents extents = score_extents(problem, problem.mask);
  extents.rows = ceil_div(extents.rows, kMaskTile);
  extents.columns = ceil_div(extents.columns, kMaskTile);
  const int64_t count = extents.vectors() * extents.columns;
  if (count > INT32_MAX - TileMask::kFirstPartial) {
    fail(ONEFLASH_UNSUPPORTED, "mask has ", count, " tiles, but at most 2^31 - 3 are supported");
  }
  Problem tiled = problem;
  tiled.mask = {};
  tiled.tile_mask.tiles = allocate_tensor(builder, DType::kI32, extents);
  auto* bits = builder.allocate<uint32_t>(count * kMaskTile * kMaskTile / 32);
  tiled.tile_mask.bits = bits;
  tiled.tile_mask.count = static_cast<int32_t>(count);
  builder.launch(
      builder.helper("mask_tiles"), count,
      common::MaskTilesParams{problem.mask, extents, problem.queries.longest, problem.keys.longest,
                              static_cast<int32_t*>(tiled.tile_mask.tiles.data), bits});
  return tiled;
}

Problem with_mask_in_quarters(Builder& builder, const Problem& problem) {
  Problem tiled = with_mask_in_tiles(builder, problem);
  TileMask& mask = tiled.tile_mask;
  if (!mask.is_fine || mask.count == 0 || problem.indices.present()) return tiled;
  auto* quarters = builder.allocate<uint8_t>(mask.count);
  builder.launch(builder.helper("mask_quarters"), builder.strided_grid(mask.count, kWarps),
                 common::MaskQuartersParams{mask.bits, mask.count, quarters});
  mask.quarters = quarters;
  return tiled;
}

Preliminary<common::DeltaParams> plan_delta(Builder& builder, Problem& problem) {
  const Extents extents = extents_of(problem.queries, problem.heads, problem.value_dim);
  Gradients& grad = problem.grad;
  if (!grad.delta.present()) grad.delta = allocate_statistic(builder, problem);
  const bool vectorised = bytes_of(problem.out.dtype) == 2 &&
                          is_aligned(problem.out, extents.columns) &&
                          is_aligned(grad.dout, extents.columns);
  const common::MeanKeyParams means = plan_mean_keys(builder, problem);
  common::Portion portion = portion_of(extents, common::DeltaParams::kPieceRows);
  portion.other_pieces =
      ceil_div<int64_t>(int64_t{means.groups} << (means.log2_across + means.log2_ways), 32);
  return {builder, builder.helper("delta"), {portion, problem, means, extents, vectorised}};
}

}  // namespace oneflash::plan
