/* oneflash: exact attention on NVIDIA GPUs and CPUs. SPDX-License-Identifier: BSD-3-Clause
 *
 * The caller owns all memory and the stream. The library allocates no device memory and never ends
 * the process. It waits for the GPU only with ONEFLASH_CHECK=1, and while the driver loads a kernel
 * at its first use. Every function may be called from any thread.
 *
 * Zero a struct, set `struct_size` to its sizeof, then fill in what you need: zero always means
 * "not used". Later releases only append fields.
 */
#ifndef ONEFLASH_H
#define ONEFLASH_H

#include <stdint.h>

#if defined(_WIN32) && defined(ONEFLASH_BUILDING)
#define ONEFLASH_API __declspec(dllexport)
#elif defined(_WIN32)
#define ONEFLASH_API __declspec(dllimport)
#else
#define ONEFLASH_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum oneflash_status {
  ONEFLASH_OK = 0,
  ONEFLASH_INVALID_ARGUMENT = 1, /* a shape, stride or option is wrong */
  ONEFLASH_INVALID_DTYPE = 2,    /* an element type is wrong */
  ONEFLASH_INVALID_INDEX = 3,    /* a length, offset or page number in a tensor is out of range */
  ONEFLASH_UNSUPPORTED = 4,      /* valid, but this build, device or forced back end lacks it */
  ONEFLASH_WORKSPACE_TOO_SMALL = 5, /* nothing was done; see oneflash_get_plan */
  ONEFLASH_DRIVER_ERROR = 6,        /* the CUDA driver is missing, too old or reported an error */
  ONEFLASH_OUT_OF_MEMORY = 7,
  ONEFLASH_INTERNAL_ERROR = 8,
  ONEFLASH_INTERRUPTED = 9 /* by the callback; the results are incomplete */
} oneflash_status;

typedef enum oneflash_dtype {
  ONEFLASH_ABSENT = 0, /* the tensor is not given */
  ONEFLASH_FLOAT32 = 1,
  ONEFLASH_FLOAT16 = 2,
  ONEFLASH_BFLOAT16 = 3,
  ONEFLASH_FLOAT8_E4M3 = 4,
  ONEFLASH_INT32 = 5,
  ONEFLASH_INT64 = 6,
  ONEFLASH_BOOL = 7 /* one byte; non-zero is true */
} oneflash_dtype;

typedef enum oneflash_device_type { ONEFLASH_CPU = 0, ONEFLASH_CUDA = 1 } oneflash_device_type;

typedef enum oneflash_backend {
  ONEFLASH_BACKEND_AUTO = 0, /* the best one, or the one that ONEFLASH_BACKEND names */
  ONEFLASH_BACKEND_CPU = 1,
  ONEFLASH_BACKEND_SIMT = 2,
  ONEFLASH_BACKEND_MMA = 3,
  ONEFLASH_BACKEND_SM90 = 4
} oneflash_backend;

typedef enum oneflash_pass { ONEFLASH_FORWARD = 0, ONEFLASH_BACKWARD = 1 } oneflash_pass;

/* Query i of a sequence sits at position p = i + keys - queries. */
typedef enum oneflash_flags {
  ONEFLASH_CAUSAL = 1 << 0,        /* see keys up to p; overrides window_right */
  ONEFLASH_WINDOW = 1 << 1,        /* window_left and window_right apply */
  ONEFLASH_TOP_LEFT = 1 << 2,      /* p = i, torch's rule */
  ONEFLASH_SCALE = 1 << 3,         /* `scale` applies; else 1 / sqrt(dim), plus value_dim with qv */
  ONEFLASH_DETERMINISTIC = 1 << 4, /* the backward repeats bit for bit; the forward always does */
  /* The backward recomputes each row's sum of probability x gradient in float32, in place of
   * taking it from the rounded `out`. An offset common to the keys then cancels out of dq. */
  ONEFLASH_CENTER_KEYS = 1 << 5,
  ONEFLASH_EMPTY_LSE_POSITIVE = 1 << 6, /* a row that sees no key gets lse +inf, not -inf */
  ONEFLASH_ROTARY_INTERLEAVED = 1 << 7, /* rotate pairs (2m, 2m + 1), not (m, m + rotary_dim / 2) */
  /* A hint for speed alone: the mask shows the average row of tiles fewer than 12 of them. */
  ONEFLASH_SPARSE_MASK = 1 << 8,
  /* The forward does nothing but fill `lse` with each row's largest score: -inf if it sees no key.
   * Sinks do not count. It takes no `out`, and any k_new must have been appended already. */
  ONEFLASH_MAX_SCORES = 1 << 9,
  /* Forward mode. The forward also reads the tangents of q, k, v, bias and sinks from whichever of
   * dq, dk, dv, dbias and dsinks are given, and writes those of out and lse to dout and dlse. It
   * takes the options of a backward, but no `indices`. */
  ONEFLASH_TANGENTS = 1 << 10,
  /* A hint for speed alone: the mask shows scattered blocks of 64 x 64, which fill few tiles. */
  ONEFLASH_FINE_MASK = 1 << 11,
  /* The caller needs only the sum of dv and the first columns of dk, as where v is a view of k. The
   * backward may then put all of that in dk, and zeros in dv, which is faster for wide heads. */
  ONEFLASH_SUM_OF_DK_DV = 1 << 12,
  /* `out` and `lse` are of the call's own keys, and not merged with those of others, as in ring
   * attention. The backward can then keep an offset common to the keys out of dq. */
  ONEFLASH_WHOLE_ROWS = 1 << 13
} oneflash_flags;

/* A view of memory on the call's device. Strides count elements, and may be zero or negative in
 * inputs. Entries past `rank` are ignored. */
typedef struct oneflash_tensor {
  void* data;
  int32_t dtype; /* oneflash_dtype */
  int32_t rank;
  int64_t shape[4];
  int64_t stride[4];
} oneflash_tensor;

/* Where a call runs. */
typedef struct oneflash_device {
  int32_t type;  /* oneflash_device_type */
  int32_t index; /* CUDA: the device ordinal. CPU: the most threads to use, 0 for the default */
  void* stream;  /* CUDA: a CUstream of any context of the device */
} oneflash_device;

enum { ONEFLASH_MASK_TILE = 128 }; /* the side of a block mask's tiles */

/* One attention call.
 *
 * A score is scale * q.k, then softcap, then ALiBi and bias, then the masks. A row that sees no key
 * gives zeros. So do rows that belong to no sequence, in `out` and in every gradient.
 *
 * Queries are dense, (batch, rows, heads, dim), or with cu_seqlens_q packed, (tokens, heads, dim).
 * Keys and values are, independently, dense, packed (cu_seqlens_k) or paged (block_table). Index
 * tensors are int32 or int64. A GPU call cannot refuse the values in them: it stays in bounds and
 * gives NaN for the sequences affected. */
typedef struct oneflash_attention {
  uint32_t struct_size;
  uint32_t flags; /* oneflash_flags */
  oneflash_device device;
  void* workspace; /* on the device, 256-byte aligned; its contents never matter */
  uint64_t workspace_bytes;
  int32_t backend;    /* oneflash_backend */
  int32_t num_splits; /* 1: a sequence's bits do not depend on the rest of the batch. Else a hint */
  double scale;
  int64_t window_left;  /* see keys from p - window_left; negative for no bound */
  int64_t window_right; /* see keys up to p + window_right; negative for no bound */
  int64_t chunk;        /* see only keys j with j / chunk == p / chunk */
  double softcap;       /* score = softcap * tanh(score / softcap) */
  double dropout;       /* the share of probabilities dropped, in [0, 1); needs rng_state */

  oneflash_tensor q;   /* float32, float16, bfloat16; forward only: float8 */
  oneflash_tensor k;   /* q's type, or in the forward float8; heads divide q's */
  oneflash_tensor v;   /* as k, with any last extent, value_dim */
  oneflash_tensor out; /* as q with value_dim; bfloat16 for a float8 q. The backward reads it */
  oneflash_tensor lse; /* float32 (batch, heads, rows) or (heads, tokens). A forward may omit it */

  /* The backward's input and outputs, each shaped and typed like its namesake. */
  oneflash_tensor dout;
  oneflash_tensor dq;
  oneflash_tensor dk;
  oneflash_tensor dv;
  oneflash_tensor dlse;   /* optional input */
  oneflash_tensor delta;  /* optional output, like lse: each row's sum of dout * out, less dlse */
  oneflash_tensor dsinks; /* optional output, float32 */
  /* Optional output: summed over the axes where bias has extent 1. On Hopper, a float32 one whose
   * last strides are -1 and 1 is summed along each diagonal. */
  oneflash_tensor dbias;

  oneflash_tensor cu_seqlens_q; /* (batch + 1) offsets of the packed sequences */
  oneflash_tensor cu_seqlens_k; /* likewise; with block_table only the lengths count */
  oneflash_tensor seqused_q;    /* (batch) how many of a sequence's rows are in use */
  oneflash_tensor seqused_k; /* likewise; for a cache, its lengths before k_new, padding included */

  oneflash_tensor alibi_slopes; /* float32 (heads) or (batch, heads): adds -slope * |p - j| */
  oneflash_tensor sinks;        /* any 16- or 32-bit float type (heads): a logit with no value */
  oneflash_tensor rng_state;    /* int64 (2): seed and offset of the dropout mask */

  /* (batch, heads, queries, keys), where any extent may be 1. Packed and cached sequences index
   * them from their own first query and key. */
  oneflash_tensor bias; /* any 16- or 32-bit float type, added to the scores */
  oneflash_tensor mask; /* bool: true is visible */
  /* In place of `mask`, one made ahead. mask_tiles is int32 (batch or 1, heads or 1, query tiles,
   * key tiles): 0 hides a tile, 1 shows it, and n + 2 refers to mask_bits[n]. mask_bits is
   * contiguous int32 (count, 128, 4): bit j % 32 of [n][i][j / 32] shows key j to query i. */
  oneflash_tensor mask_tiles;
  oneflash_tensor mask_bits;

  /* The rest is for the forward only. */
  oneflash_tensor block_table;     /* (batch, pages a sequence); k and v are (pages, rows, ...) */
  oneflash_tensor cache_batch_idx; /* (batch) which entry of k and v, or block_table, to use */
  oneflash_tensor cache_leftpad;   /* (batch) the first row of the cache in use */
  oneflash_tensor k_new; /* q's type; written into k from row seqused_k, then attended to */
  oneflash_tensor v_new;
  oneflash_tensor cu_seqlens_k_new; /* (batch + 1), when k_new and v_new are packed */
  /* Any 16- or 32-bit float type (positions, rotary_dim / 2). New key t is rotated to position
   * seqused_k + t. So is query t under a causal mask or a window; otherwise to seqused_k. */
  oneflash_tensor rotary_cos;
  oneflash_tensor rotary_sin;
  oneflash_tensor rotary_seqlens; /* (batch) takes the place of seqused_k in those positions */
  oneflash_tensor qv;             /* like q with value_dim: the score becomes q.k + qv.v */
  oneflash_tensor q_descale;      /* float32 (batch, key heads): multiplies the stored values */
  oneflash_tensor k_descale;
  oneflash_tensor v_descale;

  /* Optional callbacks. They run on the calling thread, before the call returns, and get `user`. */
  void* user;
  /* Called at most once, if a GPU call needs more than workspace_bytes. Returns that much device
   * memory, as for `workspace`, or null to fail the call with ONEFLASH_OUT_OF_MEMORY. */
  void* (*allocate_workspace)(void* user, uint64_t bytes);
  /* Gets the call's plan as JSON, which lasts until it returns, before any work is done.
   * oneflash_get_plan calls it too. */
  void (*report_plan)(void* user, const char* json);
  /* A CPU call asks about every 50 ms, and on a non-zero answer ends with ONEFLASH_INTERRUPTED. */
  int32_t (*is_interrupted)(void* user);

  /* Integers (batch, queries, key heads or 1, count), without the batch if q is packed. A query
   * attends only to these keys of its sequence, as far as the other options show them. An entry
   * outside the sequence is skipped, and a repeated one counts each time. */
  oneflash_tensor indices;

  /* In place of mask_tiles, lists of the tiles that show. The first two are int32 (batch or 1,
   * heads or 1, tiles of that side, 2): where a tile's list begins and ends in mask_entries. That
   * is contiguous int32 (count, 2): a tile of the other side, in rising order, and what mask_tiles
   * would hold for the pair. Both sides must list the same pairs. */
  oneflash_tensor mask_query_lists;
  oneflash_tensor mask_key_lists;
  oneflash_tensor mask_entries;
} oneflash_attention;

/* Joins attention over disjoint sets of keys. A part whose lse is infinite, of either sign, is
 * empty, and its values are not read. */
typedef struct oneflash_merge_args {
  uint32_t struct_size;
  uint32_t flags; /* ONEFLASH_EMPTY_LSE_POSITIVE */
  oneflash_device device;
  oneflash_tensor outs; /* any 16- or 32-bit float type (parts, rows, heads, dim) */
  oneflash_tensor lses; /* float32 (parts, rows, heads) */
  oneflash_tensor out;  /* any 16- or 32-bit float type (rows, heads, dim) */
  oneflash_tensor lse;  /* float32 (rows, heads); optional */
} oneflash_merge_args;

/* Exports the mask that a call with the same `dropout` and `rng_state` applies. */
typedef struct oneflash_dropout_args {
  uint32_t struct_size;
  uint32_t flags; /* none yet */
  oneflash_device device;
  double dropout;
  oneflash_tensor rng_state;
  oneflash_tensor keep; /* bool output (batch, heads, queries, keys) */
} oneflash_dropout_args;

/* What a call would do, without doing it. */
typedef struct oneflash_plan {
  uint32_t struct_size;
  int32_t backend; /* oneflash_backend */
  uint64_t workspace_bytes;
} oneflash_plan;

ONEFLASH_API oneflash_status oneflash_forward(const oneflash_attention* call);
ONEFLASH_API oneflash_status oneflash_backward(const oneflash_attention* call);
/* `pass` is a oneflash_pass. Reads no tensor's contents. */
ONEFLASH_API oneflash_status oneflash_get_plan(const oneflash_attention* call, int32_t pass,
                                               oneflash_plan* plan);
ONEFLASH_API oneflash_status oneflash_merge(const oneflash_merge_args* call);
ONEFLASH_API oneflash_status oneflash_dropout_mask(const oneflash_dropout_args* call);

/* An XLA_FFI_Handler for the CPU and CUDA, which makes a backward pass if it is to read `dout`, and
 * else a forward one. Its attribute `call` is the bytes of an oneflash_attention, as uint8.
 * `places` is int32: for each operand and then each result, the offset in that struct where its
 * address goes. The workspace is a result too, with 256 bytes to spare. Callbacks are not called.
 */
ONEFLASH_API void* oneflash_xla_handler(void* call_frame);

/* Why this thread's last failed call failed. Valid until the thread's next call. */
ONEFLASH_API const char* oneflash_last_error(void);
/* The same message as a JSON array of parts, for a binding to put into its own terms. Each has a
 * "text". One that names a field also has "argument". One that lists a tensor's extents, strides or
 * axes also has "axes", an array of strings, and "axes_of", the field. */
ONEFLASH_API const char* oneflash_last_error_parts(void);
ONEFLASH_API const char* oneflash_version(void);
/* JSON that describes the build and the CPU, and with `probe_gpus` the driver and its devices.
 * Valid until the thread's next call. */
ONEFLASH_API const char* oneflash_describe(int32_t probe_gpus);

#ifdef __cplusplus
}
#endif

#endif /* ONEFLASH_H */
