// Brings rows of an operand into a tile in shared memory. What lies outside the sequence or the
// head becomes zero. The tile is complete after copy_wait and a barrier.
#pragma once

#include "kernels/blockwise/task.cuh"
#include "kernels/ptx/copy.cuh"

namespace oneflash::blockwise {

template <KernelSpec kSpec>
class Loader {
 public:
  using S = Shape<kSpec>;

  OF_DEVICE Loader(const Params& params, const Task& task) : params_(params), task_(task) {}

  // `which` is 0 for Q or K, and 1 for V or dO. `row` counts from the task's first.
  template <typename Tile>
  OF_DEVICE void load_rows(unsigned char* target, int which, int row = 0, int column = 0) const {
    const SequenceSpan& span = task_.item.rows(S::kByKeys);
    load<Tile, false, kSpec.split_kv>(target, params_.operands[S::kRowSide][which], span,
                                      task_.item.head, task_.item.row + row, column);
  }

  template <typename Tile>
  OF_DEVICE void load_columns(unsigned char* target, int which, const Block& block,
                              int column = 0) const {
    const int32_t head = S::kByKeys ? block.head : params_.group.quotient(task_.item.head);
    load<Tile, kSpec.has(Feature::kPaged)>(target, params_.operands[S::kColumnSide][which],
                                           task_.item.rows(!S::kByKeys), head, block.column,
                                           column);
  }

 private:
  // Eight threads take a row of a panel.
  static constexpr int kPassRows = S::kThreads / 8;
  static constexpr int kPieceColumns = 16 / S::kElementBytes;
  static constexpr int kPanelColumns = 8 * kPieceColumns;
  static constexpr bool kGathers = kSpec.has(Feature::kAnyLayout);
  static constexpr bool kWidens = kGathers || kSpec.has(Feature::kFp8);

  // From a thread's place in pass 0. Four rows on, the swizzle has moved it by 64 bytes either way.
  OF_DEVICE static int pass_offset(int pass) {
    const int rows = pass * kPassRows;
    const int thread = ptx::thread_index();
    const int moved = rows % 8 == 0 ? 0 : ((thread ^ thread / 8) & 4) == 0 ? 64 : -64;
    return rows * tile::kPanelWidth + moved;
  }

  // Where a row starts, in elements.
  struct Row {
    int64_t offset;
    bool exists;
    bool spoiled;  // its page does not exist
  };

  // Pages that the tile does not see are not looked up.
  OF_DEVICE Row paged_row(const Tensor& tensor, int32_t head, int32_t key, int column) const {
    if (!task_.seen.contains(key)) return {0, false, false};
    const KeySlot slot = locate_key(params_.problem, task_.item.sequence.keys, key);
    return {tensor.offset(slot.entry, slot.row, head, column), slot.valid, !slot.valid};
  }

  template <typename Tile, bool kMayBePaged, bool kPacked = false>
  OF_DEVICE void load(unsigned char* target, const Operand& operand, const SequenceSpan& span,
                      int32_t head, int32_t first_row, int first_column) const {
    static_assert(Tile::kRows % kPassRows == 0);
    constexpr int kPasses = Tile::kRows / kPassRows;
    const Tensor& tensor = operand.tensor;
    const int thread = ptx::thread_index();
    const int32_t row = first_row + thread / 8;
    const int column = first_column + thread % 8 * kPieceColumns;
    const int room = operand.columns - column;
    target += Tile::offset(thread / 8, thread % 8 * 16);
    const int64_t offset = tensor.offset(span.entry, span.start + row, head) +
                           column * (kGathers ? tensor.column_stride : 1);
    const auto plain_row = [&](int pass) {
      if constexpr (kPacked) {
        const GqaPacking::Row place = task_.row_at<kSpec>(thread / 8 + pass * kPassRows);
        return Row{tensor.offset(span.entry, span.start + place.token, place.head) + column,
                   place.exists};
      }
      return Row{offset + pass * kPassRows * tensor.row_stride,
                 pass * kPassRows < span.length - row};
    };
    const bool paged = kMayBePaged && params_.problem.cache.paged();

    if (!paged && (!kWidens || operand.route == Route::kCopy)) {
      OF_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        copy<Tile>(target, pass, tensor, plain_row(pass), room);
      }
    } else if constexpr (kMayBePaged || kWidens) {
      OF_NO_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const Row source =
            paged ? paged_row(tensor, head, row + pass * kPassRows, column) : plain_row(pass);
        if (operand.route == Route::kCopy && !source.spoiled) {
          copy<Tile>(target, pass, tensor, source, room);
        } else {
          convert<Tile>(target, pass, operand, source, room);
        }
      }
    }
  }

  template <typename Tile>
  OF_DEVICE static void copy(unsigned char* target, int pass, const Tensor& tensor, const Row& row,
                             int room) {
    const auto* source =
        static_cast<const unsigned char*>(tensor.data) + row.offset * S::kElementBytes;
    OF_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int byte = panel * tile::kPanelWidth;
      ptx::copy_async(ptx::shared_address(target) + pass_offset(pass) + panel * Tile::kPanelBytes,
                      source + byte, row.exists && panel * kPanelColumns < room);
    }
  }

  template <typename Tile>
  OF_DEVICE static void convert(unsigned char* target, int pass, const Operand& operand,
                                const Row& row, int room) {
    const Tensor& tensor = operand.tensor;
    const uint32_t filler = row.spoiled ? ~0U : 0U;  // all ones are NaN in every type
    OF_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int column = panel * kPanelColumns;
      tile::Words4 piece{{filler, filler, filler, filler}};
      if (kWidens && row.exists && column < room) {
        piece = kGathers && operand.route == Route::kGather
                    ? gather(tensor, row.offset + column * tensor.column_stride, room - column)
                    : widen(tensor, row.offset + column);
      }
      *reinterpret_cast<tile::Words4*>(target + pass_offset(pass) + panel * Tile::kPanelBytes) =
          piece;
    }
  }

  OF_DEVICE static tile::Words4 widen(const Tensor& tensor, int64_t offset) {
    const tile::Words2 narrow =
        static_cast<const tile::Words2*>(tensor.data)[offset / kPieceColumns];
    tile::Words4 wide;
    OF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = narrow.word[i / 2];
      if constexpr (kSpec.dtype == DType::kF32) {
        wide.word[i] = ptx::bits_of(tensor.dtype == DType::kF16
                                        ? tile::unpack_pair<DType::kF16>(word, i % 2)
                                        : tile::unpack_pair<DType::kBF16>(word, i % 2));
      } else {
        wide.word[i] = tile::pack_pair<kSpec.dtype>(tile::unpack_e4m3(word >> (i % 2 * 16)),
                                                    tile::unpack_e4m3(word >> (i % 2 * 16 + 8)));
      }
    }
    return wide;
  }

  OF_DEVICE static tile::Words4 gather(const Tensor& tensor, int64_t offset, int count) {
    tile::Words4 piece;
    OF_UNROLL
    for (int i = 0; i < 4; ++i) {
      piece.word[i] =
          i < count ? ptx::bits_of(tile::load_element(tensor, offset + i * tensor.column_stride))
                    : 0;
    }
    return piece;
  }

  const Params& params_;
  const Task& task_;
};

}  // namespace oneflash::blockwise
