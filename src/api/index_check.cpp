#include "api/index_check.h"

#include "core/error.h"
#include "core/sequence.h"

namespace oneflash::api {
namespace {

template <typename... Parts>
[[noreturn]] void refuse_index(const Parts&... parts) {
  fail(ONEFLASH_INVALID_INDEX, parts...);
}

template <typename... Reason>
void check_entry(const char* name, const IndexArray& array, int32_t index, int64_t least,
                 int64_t most, const Reason&... reason) {
  if (!array.present()) return;
  const int64_t value = array(index);
  if (value < least || value > most) {
    refuse_index(Argument{name}, "[", index, "] is ", value, "; it must be from ", least, " to ",
                 most, ", ", reason...);
  }
}

void check_offsets(const char* name, const IndexArray& offsets, int32_t batch, int32_t rows) {
  if (!offsets.present()) return;
  for (int32_t index = 0; index <= batch; ++index) {
    check_entry(name, offsets, index, index == 0 ? 0 : offsets(index - 1), rows,
                "since offsets never fall or pass the token count");
  }
}

void check_length(const char* rows, int32_t index, int64_t length, int32_t longest) {
  if (length <= longest) return;
  refuse_index("sequence ", index, " has ", length, " ", rows, "; the most is ", longest,
               longest == kMaxSequence
                   ? Message()
                   : Message(", which is as far as ", Argument{"bias"}, ", ", Argument{"mask"},
                             " or ", Argument{"mask_tiles"}, " reaches"));
}

// The rows that a sequence owns, given offsets that have passed their check.
int64_t room_of(const RowLayout& layout, int32_t index) {
  return layout.packed() ? layout.offsets(index + 1) - layout.offsets(index) : layout.rows;
}

void check_queries(const RowLayout& queries, int32_t index) {
  const int64_t room = room_of(queries, index);
  check_entry("seqused_q", queries.used, index, 0, room, "the rows that ", Argument{"q"},
              " has for it");
  check_length("queries", index, queries.used.present() ? queries.used(index) : room,
               queries.longest);
}

void check_keys(const Problem& problem, int32_t index) {
  const RowLayout& keys = problem.keys;
  const Cache& cache = problem.cache;
  check_entry("cache_batch_idx", cache.batch_index, index, 0,
              (cache.paged() ? cache.table_rows : keys.entries) - 1,
              cache.paged() ? "a row of block_table" : "an entry of the cache");
  const int64_t room = cache.paged()
                           ? min_of<int64_t>(int64_t{cache.table_columns} * keys.rows, kMaxSequence)
                           : room_of(keys, index);
  int64_t filled = keys.packed() ? room_of(keys, index) : room;
  if (keys.used.present()) filled = keys.used(index);
  const int64_t added = problem.append.present() ? room_of(problem.append.layout, index) : 0;
  check_length("new keys", index, added, kMaxSequence);
  if (filled < least_cache_length(problem.append) || filled > room - added) {
    refuse_index(Argument{keys.used.present() ? "seqused_k" : "cu_seqlens_k"}, " gives sequence ",
                 index, " a length of ", filled,
                 added > 0 ? Message(", and ", Argument{"k_new"}, " adds ", added) : Message(),
                 "; it must be from 0 to ", room, ", the rows that ",
                 Argument{cache.paged() ? "block_table" : "k"},
                 cache.paged() ? "" : " (without a block_table)", " has for it");
  }
  check_entry("cache_leftpad", cache.leftpad, index, 0, max_of<int64_t>(filled, 0),
              "the sequence's length");
  const int64_t padding = cache.leftpad.present() ? cache.leftpad(index) : 0;
  check_length("keys", index, filled + added - padding, keys.longest);
}

void check_pages(const Problem& problem, const SequenceSpan& keys) {
  if (!problem.cache.paged() || keys.length == 0) return;
  const int32_t last = (keys.start + keys.length - 1) / problem.keys.rows;
  for (int32_t column = keys.start / problem.keys.rows; column <= last; ++column) {
    const int64_t page = problem.cache.block_table(keys.entry, column);
    if (page < 0 || page >= problem.keys.entries) {
      refuse_index(Argument{"block_table"}, "[", keys.entry, ", ", column, "] is ", page,
                   "; it is in use, so it must be one of the cache's ", problem.keys.entries,
                   " pages");
    }
  }
}

}  // namespace

void check_indices(const Problem& problem) {
  const Append& append = problem.append;
  check_offsets("cu_seqlens_q", problem.queries.offsets, problem.batch, problem.queries.rows);
  check_offsets("cu_seqlens_k", problem.keys.offsets, problem.batch,
                problem.cache.paged() ? INT32_MAX : problem.keys.rows);
  check_offsets("cu_seqlens_k_new", append.layout.offsets, problem.batch, append.layout.rows);
  for (int32_t index = 0; index < problem.batch; ++index) {
    check_queries(problem.queries, index);
    check_keys(problem, index);
    const Sequence sequence = locate(problem, index);
    if (!sequence.valid()) {  // all that is left to be wrong is a rotary position
      refuse_index(Argument{"rotary_cos"}, " and ", Argument{"rotary_sin"}, " have ",
                   append.rotary_rows, " positions; they must cover the new rows of sequence ",
                   index, ", which start at position ", rotary_position(problem, index));
    }
    check_pages(problem, sequence.keys);
  }
}

}  // namespace oneflash::api
