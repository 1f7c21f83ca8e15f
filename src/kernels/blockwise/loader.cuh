// Brings rows of an operand into a tile in shared memory. What lies outside the sequence or the
// head becomes zero. The tile is complete after copy_wait and a barrier.
#pragma once

#include "kernels/blockwise/task.cuh"
#include "kernels/ptx/copy.cuh"

namespace oneflash::blockwise {

// The rows of a tile lie at even steps, or are looked up: keys in pages, keys in a list, or the
// heads of a query that has a list. `kThreads` adjacent threads share the work.
template <KernelSpec kSpec, int kThreads = Shape<kSpec>::kThreads>
class Loader {
  // Eight threads take a row of a panel.
  static constexpr int kPassRows = kThreads / 8;

 public:
  using S = Shape<kSpec>;

  // Where a warp's rows of a tile start. Lane l has number l % 4 of pass l / 4, of each 8 passes.
  template <int kRows>
  struct LookedUp {
    int64_t offset[ceil_div(kRows, 8 * kPassRows)];

    // Where one warp loads the whole tile.
    OF_DEVICE bool lacks_rows() const {
      bool lacks = false;
      OF_UNROLL
      for (const int64_t each : offset) lacks |= each == kNoRow;
      return ptx::any(lacks);
    }
    OF_DEVICE bool lacks_pages() const {
      return kSpec.has(Feature::kPaged) &&
             ptx::any(offset[0] == kNoPage || offset[(kRows - 1) / (8 * kPassRows)] == kNoPage);
    }
  };

  OF_DEVICE Loader(const Params& params, const Task& task) : params_(params), task_(task) {}

  // `which` is an operand's number. `row` counts from the task's first.
  template <typename Tile>
  OF_DEVICE void load_rows(unsigned char* target, int which, int row = 0, int column = 0) const {
    const Operand& operand = params_.operands[S::kRowSide][which];
    if constexpr (S::kIndexed) {
      const int32_t first = S::kByKeys ? task_.first_position + row : row;
      load<Tile>(target, operand, look_up<Tile::kRows, S::kByKeys>(operand.tensor, first), column);
    } else {
      load<Tile, kSpec.split_kv>(target, operand, task_.item.rows(S::kByKeys), task_.item.head,
                                 task_.item.row + row, column);
    }
  }

  template <typename Tile>
  OF_DEVICE void load_columns(unsigned char* target, int which, const Block& block,
                              int column = 0) const {
    load_columns<Tile>(target, which, block, find_columns<Tile::kRows>(which, block), column);
  }

  // Its two halves, between which a producer can wait for the target.
  template <int kRows>
  OF_DEVICE LookedUp<kRows> find_columns(int which, const Block& block) const {
    if (!looks_up_columns()) return {};
    if (S::kIndexed && S::kForward) prefetch_list<kRows>(block.column - 2 * kRows);
    return look_up<kRows, !S::kByKeys>(params_.operands[S::kColumnSide][which].tensor,
                                       block.column);
  }
  template <typename Tile>
  OF_DEVICE void load_columns(unsigned char* target, int which, const Block& block,
                              const LookedUp<Tile::kRows>& found, int column) const {
    const Operand& operand = params_.operands[S::kColumnSide][which];
    if (looks_up_columns()) return load<Tile>(target, operand, found, column);
    load<Tile, false>(target, operand, task_.item.rows(!S::kByKeys),
                      S::kByKeys ? block.head : kv_head(), block.column, column);
  }

  // Where a thread's part of each pass comes from. With that known, loading takes little more than
  // the copies themselves.
  template <int kRows>
  struct Sources {
    const unsigned char* rows[kRows / kPassRows];
    bool are_whole;  // if not, some row is missing and they are of no use
  };

  // For one warp, and an operand that is copied as it is.
  template <int kRows>
  OF_DEVICE Sources<kRows> find_sources(int which, const Block& block, int column) const {
    static_assert(kThreads == 32 && !kWidens);
    const Tensor& tensor = params_.operands[S::kColumnSide][which].tensor;
    const unsigned char* first = address_of(tensor, column + thread() % 8 * kPieceColumns);
    Sources<kRows> sources;
    if (looks_up_columns()) {
      const LookedUp<kRows> found = find_columns<kRows>(which, block);
      sources.are_whole = !found.lacks_rows() && !found.lacks_pages();
      OF_UNROLL
      for (int pass = 0; pass < kRows / kPassRows; ++pass) {
        const int64_t bytes = found.offset[pass / 8] * uint64_t{S::kElementBytes};
        sources.rows[pass] = first + ptx::shuffle(bytes, pass % 8 * 4 + tile::lane() / 8);
      }
    } else {
      const SequenceSpan& span = task_.item.rows(!S::kByKeys);
      sources.are_whole = ptx::any(block.column + kRows <= span.length);
      first +=
          S::kElementBytes * tensor.offset(span.entry, span.start + block.column + thread() / 8,
                                           S::kByKeys ? block.head : kv_head());
      OF_UNROLL
      for (int pass = 0; pass < kRows / kPassRows; ++pass) {
        sources.rows[pass] = first + pass * kPassRows * S::kElementBytes * tensor.row_stride;
      }
    }
    return sources;
  }

  // Asks L2 for what `load_whole` will copy.
  template <typename Tile>
  OF_DEVICE static void prefetch_whole(const Sources<Tile::kRows>& sources) {
    constexpr int kPieceBytes = Tile::kPanels * tile::kPanelWidth / 8;
    OF_UNROLL
    for (const unsigned char* row : sources.rows) {
      ptx::prefetch_line(row + thread() % 8 * (kPieceBytes - 16));
    }
  }

  // The operand must have all the tile's columns, which start `shift` bytes after the sources.
  template <typename Tile>
  OF_DEVICE static void load_whole(unsigned char* target, const Sources<Tile::kRows>& sources,
                                   int64_t shift = 0) {
    target += Tile::offset(thread() / 8, thread() % 8 * 16);
    OF_UNROLL
    for (int pass = 0; pass < Tile::kRows / kPassRows; ++pass) {
      copy<Tile>(target, pass, sources.rows[pass] + shift, true, INT32_MAX);
    }
  }

 private:
  static constexpr int kPieceColumns = 16 / S::kElementBytes;
  static constexpr int kPanelColumns = 8 * kPieceColumns;
  static constexpr bool kGathers = kSpec.has(Feature::kAnyLayout);
  static constexpr bool kWidens = kGathers || kSpec.has(Feature::kFp8);
  // In the place of an offset.
  static constexpr int64_t kNoRow = INT64_MIN;
  static constexpr int64_t kNoPage = INT64_MIN + 1;

  OF_DEVICE static int thread() {
    // These have no registers in which to keep their operands' addresses.
    if (S::kTangents || kSpec.lean) return ptx::thread_index() / 32 * 32 + ptx::fresh_lane();
    return kThreads == S::kThreads ? ptx::thread_index() : ptx::thread_index() % kThreads;
  }
  OF_DEVICE int32_t kv_head() const {
    return S::kByKeys ? task_.item.head : params_.group.quotient(task_.item.head);
  }
  OF_DEVICE bool looks_up_columns() const {
    return S::kIndexed || (kSpec.has(Feature::kPaged) && params_.problem.cache.paged());
  }

  // From a thread's place in pass 0. Four rows on, the swizzle has moved it by 64 bytes either way.
  OF_DEVICE static int pass_offset(int pass) {
    const int rows = pass * kPassRows;
    const int moved = rows % 8 == 0 ? 0 : ((thread() ^ thread() / 8) & 4) == 0 ? 64 : -64;
    return rows * tile::kPanelWidth + moved;
  }

  // Where a row starts, in elements.
  struct Row {
    int64_t offset;
    bool exists;
    bool spoiled;  // its page does not exist
  };

  // Lists come from memory, and every copy waits for them. A lane asks for 16 of a block's entries.
  template <int kRows>
  OF_DEVICE void prefetch_list(int32_t first) const {
    const IndexArray& entries = task_.list.entries;
    const int32_t position = first + tile::lane() * 16 % kRows;
    if (position < 0) return;
    ptx::prefetch_line(static_cast<const char*>(entries.data) +
                       position * entries.stride * bytes_of(entries.dtype));
  }

  // Pages that the tile does not see are not looked up.
  OF_DEVICE int64_t key_offset(const Tensor& tensor, int32_t position) const {
    const int32_t key = S::kIndexed ? task_.list.key_at(position) : position;
    if (S::kIndexed ? key == KeyList::kSkipped : !task_.seen.contains(key)) return kNoRow;
    const KeySlot slot = locate_key(params_.problem, task_.item.sequence.keys, key);
    return slot.valid ? tensor.offset(slot.entry, slot.row, kv_head()) : kNoPage;
  }

  OF_DEVICE int64_t head_offset(const Tensor& tensor, int32_t number) const {
    const SequenceSpan& span = task_.item.sequence.queries;
    if (number >= task_.heads.size()) return kNoRow;
    return tensor.offset(span.entry, span.start + task_.item.row, task_.heads.begin + number);
  }

  template <int kRows, bool kOfKeys>
  OF_DEVICE LookedUp<kRows> look_up(const Tensor& tensor, int32_t first) const {
    LookedUp<kRows> found;
    int row = tile::lane() / 4 * kPassRows + thread() / 32 * 4 + tile::lane() % 4;
    OF_UNROLL
    for (int64_t& offset : found.offset) {
      offset = row >= kRows ? kNoRow
               : kOfKeys    ? key_offset(tensor, first + row)
                            : head_offset(tensor, first + row);
      row += 8 * kPassRows;
    }
    return found;
  }

  template <typename Tile>
  OF_DEVICE static void load(unsigned char* target, const Operand& operand,
                             const LookedUp<Tile::kRows>& found, int first_column) {
    constexpr int kPasses = Tile::kRows / kPassRows;
    static_assert(kPasses * kPassRows == Tile::kRows && kPasses <= 16);
    const int column = first_column + thread() % 8 * kPieceColumns;
    const int room = operand.columns - column;
    target += Tile::offset(thread() / 8, thread() % 8 * 16);
    const auto row_of = [&](int pass) {
      const int64_t own = pass < 8 ? found.offset[0] : found.offset[(kPasses - 1) / 8];
      const int64_t offset = ptx::shuffle(own, pass % 8 * 4 + tile::lane() / 8);
      const bool exists = offset > kNoPage;
      return Row{(exists ? offset : 0) + column * (kGathers ? operand.tensor.column_stride : 1),
                 exists, offset == kNoPage};
    };
    if (!found.lacks_pages() && (!kWidens || operand.route == Route::kCopy)) {
      OF_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const Row source = row_of(pass);
        copy<Tile>(target, pass, address_of(operand.tensor, source.offset), source.exists, room);
      }
    } else {
      OF_NO_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const Row source = row_of(pass);
        if (operand.route == Route::kCopy && !source.spoiled) {
          copy<Tile>(target, pass, address_of(operand.tensor, source.offset), source.exists, room);
        } else {
          convert<Tile>(target, pass, operand, source, room);
        }
      }
    }
  }

  template <typename Tile, bool kPacked>
  OF_DEVICE void load(unsigned char* target, const Operand& operand, const SequenceSpan& span,
                      int32_t head, int32_t first_row, int first_column) const {
    static_assert(Tile::kRows % kPassRows == 0);
    constexpr int kPasses = Tile::kRows / kPassRows;
    const Tensor& tensor = operand.tensor;
    const int32_t row = first_row + thread() / 8;
    const int column = first_column + thread() % 8 * kPieceColumns;
    const int room = operand.columns - column;
    target += Tile::offset(thread() / 8, thread() % 8 * 16);
    const int64_t offset = tensor.offset(span.entry, span.start + row, head) +
                           column * (kGathers ? tensor.column_stride : 1);
    const int32_t rows_left = span.length - row;
    const auto row_of = [&](int pass) {
      if constexpr (kPacked) {
        const GqaPacking::Row place = task_.row_at<kSpec>(thread() / 8 + pass * kPassRows);
        return Row{tensor.offset(span.entry, span.start + place.token, place.head) + column,
                   place.exists};
      }
      return Row{offset + pass * kPassRows * tensor.row_stride, pass * kPassRows < rows_left};
    };
    if (!kWidens || operand.route == Route::kCopy) {
      const unsigned char* source = address_of(tensor, offset);
      const int64_t pass_bytes = kPassRows * S::kElementBytes * tensor.row_stride;
      OF_UNROLL
      for (int pass = 0; pass < kPasses; ++pass, source += pass_bytes) {
        const Row own = row_of(pass);
        copy<Tile>(target, pass, kPacked ? address_of(tensor, own.offset) : source, own.exists,
                   room);
      }
    } else {
      OF_NO_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        convert<Tile>(target, pass, operand, row_of(pass), room);
      }
    }
  }

  OF_DEVICE static const unsigned char* address_of(const Tensor& tensor, int64_t offset) {
    return static_cast<const unsigned char*>(tensor.data) + offset * S::kElementBytes;
  }

  template <typename Tile>
  OF_DEVICE static void copy(unsigned char* target, int pass, const unsigned char* source,
                             bool exists, int room) {
    OF_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int byte = panel * tile::kPanelWidth;
      ptx::copy_async(ptx::shared_address(target) + pass_offset(pass) + panel * Tile::kPanelBytes,
                      source + byte, exists && panel * kPanelColumns < room);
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
