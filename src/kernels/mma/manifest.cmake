# The host takes the first row that serves the call and fits the chip's shared memory:
# 64 KB on sm_75, 163 on sm_80 and sm_87, 227 on sm_90 and sm_100, and otherwise 99.
# What no row takes goes to the wide kernels.

set(_mma_forward       KERNEL mma::Forward      LAYOUT blockwise::ResidentLayout SOURCE mma/attention.cuh)
set(_mma_backward      KERNEL mma::Backward     LAYOUT blockwise::ResidentLayout SOURCE mma/attention.cuh)
set(_mma_wide_forward  KERNEL mma::WideForward  LAYOUT blockwise::PanelLayout    SOURCE mma/attention.cuh)
set(_mma_wide_backward KERNEL mma::WideBackward LAYOUT blockwise::PanelLayout    SOURCE mma/attention.cuh)
set(_mma_max_scores    KERNEL mma::MaxScores    LAYOUT blockwise::PanelLayout    SOURCE mma/attention.cuh)
set(_mma_forward_tangents      KERNEL mma::Tangent     LAYOUT blockwise::ResidentLayout SOURCE mma/attention.cuh)
set(_mma_wide_forward_tangents KERNEL mma::WideTangent LAYOUT blockwise::PanelLayout    SOURCE mma/attention.cuh)
set(_mma_short_forward ${_mma_forward})
set(_mma_fused KERNEL mma::FusedBackward LAYOUT mma::FusedLayout SOURCE mma/fused_backward.cuh)
set(_mma_short_backward ${_mma_fused})
set(_mma_fused_f32 KERNEL mma::FusedFloatBackward LAYOUT mma::FusedFloatLayout SOURCE mma/fused_float.cuh)

# The features of each family: those of all its rows, and those of the rows that end in "options".
# A "dense" row has none that needs an index array. One for "indices" has the options too.
set(_plain_mma_forward ${caches})
set(_plain_mma_backward deterministic center_keys dbias)
set(_plain_mma_wide_forward ${caches} qv)
set(_plain_mma_max_scores ${caches} qv max_scores)
set(_plain_mma_wide_backward ${_plain_mma_backward})
set(_plain_mma_short_backward deterministic)
set(_options_mma_short_forward ${caches})
set(_options_mma_forward block_table odd_pages descales)
set(_options_mma_wide_forward ${_options_mma_forward})
set(_options_mma_max_scores ${_options_mma_forward})

function(_oneflash_mma_rows family dtype least greatest)
  foreach(spec IN LISTS ARGN)
    set(source ${_${family}})
    if(DEFINED _${family}_${dtype})
      set(source ${_${family}_${dtype}})
    endif()
    set(features ${sequences} chunk ${_plain_${family}})
    if(spec MATCHES " dense$")
      set(features window sinks ${_plain_${family}} TAG dense)
    elseif(spec MATCHES " dense_bias$")
      set(features window sinks ${_plain_${family}} bias query_bias TAG dense_bias)
    elseif(spec MATCHES " tangents$")
      set(source ${_${family}_tangents})
      set(features ${sequences} score_mods ${masks} tangents TAG tangents)
    elseif(spec MATCHES " (options|indices)$")
      set(tag ${CMAKE_MATCH_1})
      if(tag STREQUAL "indices")
        list(APPEND features indices)
      endif()
      list(APPEND features score_mods ${masks} ${_options_${family}})
      if(family MATCHES "^mma_(forward|wide_forward|max_scores)" AND NOT dtype STREQUAL "f32")
        list(APPEND features fp8 mixed_types)  # it is widened to 16 bits, but no further
      endif()
      list(APPEND features TAG ${tag})
    elseif(spec MATCHES " small(_spare)?$")
      list(APPEND features SMALL)
    elseif(spec MATCHES " no_chunk$")  # where it is alone on a multiprocessor, that code costs 1%
      list(REMOVE_ITEM features chunk)
    elseif(spec MATCHES " not_orin$")  # it would spill there
      list(APPEND features EXCEPT 87)
    endif()
    if(family MATCHES "short" OR spec MATCHES " (indices|tangents|small_spare)$")
      list(APPEND features SPARE)
    endif()
    string(REGEX REPLACE " (dense|dense_bias|options|indices|tangents|small|small_spare|no_chunk|not_orin)$" "" spec "${spec}")
    if(NOT spec MATCHES "dq=1")
      list(REMOVE_ITEM features ${_plain_mma_backward})
    endif()
    if(spec MATCHES "dq=1" AND NOT dtype STREQUAL "f32" AND NOT "indices" IN_LIST features)
      list(PREPEND features mean_key)
    endif()
    oneflash_kernels(${family} ${source} LAYOUT_SOURCE mma/layout.h SM ${least} ${greatest} AMPERE
                     DTYPES ${dtype} SPECS ${spec} FEATURES ${features})
  endforeach()
endfunction()

# Turing's tensor cores lack bfloat16.
function(_oneflash_mma_16 family least greatest)
  _oneflash_mma_rows(${family} f16 ${least} ${greatest} ${ARGN})
  if(greatest GREATER_EQUAL 80)
    if(least LESS 80)
      set(least 80)
    endif()
    _oneflash_mma_rows(${family} bf16 ${least} ${greatest} ${ARGN})
  endif()
endfunction()

# Small thread blocks, two or three to a multiprocessor, drift apart: one's softmax then runs beside
# another's products. On an H100 that made head size 256 about 15% faster than 8 warps did. Where
# only one of them would fit, the host takes the next row of the same head size.
_oneflash_mma_16(mma_forward 80 999
  "head_dim=64 value_dim=64 rows=128 columns=64 warps=4 blocks=3 lean=1")
_oneflash_mma_16(mma_forward 75 75 "head_dim=64 value_dim=64 rows=128 columns=64 warps=4")
_oneflash_mma_16(mma_forward 75 999
  "head_dim=64 value_dim=64 rows=64 columns=64 warps=4 blocks=3 split_kv=1 options")
_oneflash_mma_16(mma_forward 80 100 "head_dim=96 value_dim=96 rows=128 columns=64 warps=4")
_oneflash_mma_16(mma_forward 80 999 "head_dim=96 value_dim=96 rows=128 columns=32 warps=4 small_spare")
_oneflash_mma_16(mma_forward 75 75
  "head_dim=96 value_dim=96 rows=128 columns=64 warps=8"
  "head_dim=128 value_dim=128 rows=128 columns=64 warps=8")
_oneflash_mma_16(mma_forward 80 100 "head_dim=128 value_dim=128 rows=128 columns=64 warps=4 lean=1")
_oneflash_mma_16(mma_forward 80 999 "head_dim=128 value_dim=128 rows=128 columns=32 warps=4 small_spare")
_oneflash_mma_16(mma_forward 75 999
  "head_dim=128 value_dim=128 rows=64 columns=64 warps=4 split_kv=1 options")
_oneflash_mma_16(mma_forward 90 100 "head_dim=192 value_dim=128 rows=128 columns=64 warps=4 lean=1")
_oneflash_mma_16(mma_forward 80 999 "head_dim=192 value_dim=128 rows=128 columns=64 warps=8 small")
_oneflash_mma_16(mma_forward 80 999
  "head_dim=256 value_dim=256 rows=64 columns=64 warps=4 no_chunk"
  "head_dim=256 value_dim=256 rows=64 columns=32 warps=4 split_kv=1 options")
_oneflash_mma_16(mma_forward 90 100
  "head_dim=512 value_dim=512 rows=128 columns=64 warps=8 slice=256")
_oneflash_mma_16(mma_wide_forward 75 999 "rows=128 columns=64 warps=8 slice=256 options")
_oneflash_mma_16(mma_max_scores 75 999 "rows=128 columns=64 warps=8 options")

set(fused "dk=1 dv=1 adds_dq=1")
_oneflash_mma_16(mma_fused 80 100
  "${fused} head_dim=64 value_dim=64 rows=128 columns=128 warps=8 not_orin")
_oneflash_mma_16(mma_fused 80 999
  "${fused} head_dim=64 value_dim=64 rows=128 columns=64 warps=8")
_oneflash_mma_16(mma_fused 75 75
  "${fused} head_dim=64 value_dim=64 rows=128 columns=32 warps=8 stages=1")
_oneflash_mma_16(mma_fused 75 999
  "${fused} head_dim=64 value_dim=64 rows=64 columns=64 warps=4 stages=1 options")
_oneflash_mma_16(mma_fused 80 100
  "${fused} head_dim=96 value_dim=96 rows=128 columns=64 warps=8"
  "${fused} head_dim=128 value_dim=128 rows=128 columns=64 warps=8 not_orin")
_oneflash_mma_16(mma_fused 80 999
  "${fused} head_dim=128 value_dim=128 rows=128 columns=32 warps=8 stages=1 small"
  "${fused} head_dim=128 value_dim=128 rows=64 columns=64 warps=8 stages=1 options")
_oneflash_mma_16(mma_fused 75 75
  "${fused} head_dim=128 value_dim=128 rows=64 columns=32 warps=8 stages=1"
  "${fused} head_dim=128 value_dim=128 rows=64 columns=32 warps=4 stages=1 options")
_oneflash_mma_16(mma_fused 80 100
  "${fused} head_dim=192 value_dim=128 rows=64 columns=64 warps=8")
_oneflash_mma_16(mma_fused 80 999
  "${fused} head_dim=192 value_dim=128 rows=64 columns=64 warps=8 stages=1 small_spare")
_oneflash_mma_16(mma_fused 90 100
  "${fused} head_dim=256 value_dim=256 rows=64 columns=64 warps=8")
_oneflash_mma_16(mma_fused 80 100
  "${fused} head_dim=256 value_dim=256 rows=64 columns=64 warps=8 stages=1 options")
_oneflash_mma_16(mma_fused 80 999
  "${fused} head_dim=256 value_dim=256 rows=64 columns=32 warps=8 stages=1 register_operands=1 small_spare")
oneflash_kernels(mma_finish KERNEL mma::Finish SOURCE mma/finish.cuh LAYOUT common::PlainLayout
                 LAYOUT_SOURCE common/params.h SM 75 999 AMPERE DTYPES f16 bf16 f32)

# For short sequences, where starting and finishing a tile is most of the work, and many small thread
# blocks hide that best. They compete with Hopper's kernels too.
set(d32 "head_dim=32 value_dim=32")
set(d64 "head_dim=64 value_dim=64")
set(d96 "head_dim=96 value_dim=96")
set(d128 "head_dim=128 value_dim=128")
_oneflash_mma_16(mma_short_forward 80 999
  "${d32} rows=16 columns=16 warps=1 blocks=24 dense"
  "${d32} rows=32 columns=32 warps=2 blocks=12 dense"
  "${d32} rows=48 columns=48 warps=3 blocks=7 dense"
  "${d32} rows=64 columns=64 warps=4 blocks=5 dense"
  "${d64} rows=16 columns=16 warps=1 blocks=20 dense"
  "${d64} rows=32 columns=32 warps=2 blocks=10 dense"
  "${d64} rows=48 columns=48 warps=3 blocks=5 dense"
  "${d64} rows=64 columns=64 warps=4 blocks=4 dense"
  "${d64} rows=80 columns=80 warps=5 blocks=3 dense"
  "${d96} rows=16 columns=16 warps=1 blocks=16 dense"
  "${d96} rows=32 columns=32 warps=2 blocks=8 dense"
  "${d96} rows=64 columns=64 warps=4 blocks=3 dense"
  "${d128} rows=16 columns=16 warps=1 blocks=12 dense"
  "${d128} rows=64 columns=48 warps=4 blocks=3 dense"
  "${d32} rows=48 columns=48 warps=3 blocks=5 dense_bias"
  "${d32} rows=64 columns=64 warps=4 blocks=4 dense_bias"
  "${d64} rows=64 columns=64 warps=4 blocks=4 dense_bias"
  "${d32} rows=64 columns=64 warps=4 blocks=4"
  "${d64} rows=32 columns=32 warps=2 blocks=8"
  "${d64} rows=64 columns=64 warps=4 blocks=4 lean=1"
  "${d96} rows=64 columns=48 warps=4 blocks=3"
  "${d32} rows=64 columns=64 warps=4 blocks=4 options"
  "${d64} rows=64 columns=32 warps=4 blocks=4 options")
# Other chips have no room in the wheel for this.
_oneflash_mma_16(mma_short_forward 90 90 "${d64} rows=48 columns=96 warps=3 blocks=5 dense")
set(owner "${fused} owns_dq=1")
_oneflash_mma_16(mma_short_backward 80 999
  "${owner} ${d32} rows=32 columns=32 warps=2 stages=1 blocks=8 dense"
  "${owner} ${d32} rows=64 columns=64 warps=4 stages=1 blocks=3 dense"
  "${owner} ${d32} rows=128 columns=32 warps=4 blocks=3 dense"
  "${owner} ${d64} rows=32 columns=32 warps=2 stages=1 blocks=6 dense"
  "${owner} ${d64} rows=64 columns=32 warps=4 blocks=3 dense"
  "${owner} ${d64} rows=128 columns=32 warps=8 blocks=2 lean=1 dense"
  "${owner} ${d128} rows=32 columns=32 warps=2 stages=1 blocks=4 dense"
  "${owner} ${d128} rows=64 columns=32 warps=4 blocks=2 dense"
  "${owner} ${d32} rows=64 columns=64 warps=4 stages=1 blocks=3 dense_bias")
# Other chips have no room in the wheel for these.
_oneflash_mma_16(mma_short_backward 90 90
  "${owner} ${d32} rows=128 columns=32 warps=4 blocks=3 dense_bias"
  "${owner} ${d64} rows=128 columns=32 warps=8 blocks=2 lean=1 dense_bias")
_oneflash_mma_16(mma_short_backward 80 999
  "${owner} ${d64} rows=64 columns=32 warps=4 blocks=3"
  "${owner} ${d64} rows=64 columns=64 warps=4 stages=1 blocks=2 options")

_oneflash_mma_16(mma_backward 75 999
  "dq=1 head_dim=64 value_dim=64 rows=64 columns=64 warps=4 options"
  "dq=1 head_dim=128 value_dim=128 rows=64 columns=64 warps=4 options")
_oneflash_mma_16(mma_wide_backward 75 999
  "dq=1 rows=128 columns=64 warps=8 slice=256 options"
  "dk=1 rows=128 columns=64 warps=8 slice=256 options"
  "dv=1 rows=128 columns=64 warps=8 slice=256 options")

_oneflash_mma_16(mma_forward 80 999 "${d128} rows=64 columns=32 warps=4 tangents")
_oneflash_mma_16(mma_wide_forward 75 999 "rows=128 columns=64 warps=8 slice=128 tangents")

# A tile's rows, or where those are keys its columns, are the heads of one query.
_oneflash_mma_16(mma_forward 80 999
  "${d128} rows=16 columns=32 warps=1 indices"
  "head_dim=256 value_dim=256 rows=16 columns=32 warps=1 indices")
# Compiled for Hopper itself, it adds four floats at a time.
oneflash_kernels(mma_backward ${_mma_backward} LAYOUT_SOURCE mma/layout.h SM 90 90 DTYPES f16 bf16
                 FEATURES ${sequences} chunk indices TAG hopper_indices
                 SPECS "dk=1 dv=1 ${d128} rows=64 columns=16 warps=4")
_oneflash_mma_16(mma_backward 80 999
  "dq=1 ${d128} rows=16 columns=32 warps=1 indices"
  "dk=1 dv=1 ${d128} rows=64 columns=16 warps=4 indices")
_oneflash_mma_16(mma_wide_forward 80 999 "rows=64 columns=64 warps=4 slice=256 indices")
_oneflash_mma_16(mma_wide_backward 80 999
  "dq=1 rows=64 columns=64 warps=4 slice=256 indices"
  "dk=1 dv=1 rows=64 columns=64 warps=4 slice=128 indices")

_oneflash_mma_rows(mma_forward f32 80 999
  "head_dim=64 value_dim=64 rows=64 columns=64 warps=4 options")
_oneflash_mma_rows(mma_forward f32 80 100
  "head_dim=128 value_dim=128 rows=128 columns=64 warps=8 options")
_oneflash_mma_rows(mma_forward f32 80 999
  "head_dim=128 value_dim=128 rows=128 columns=32 warps=8 options")
_oneflash_mma_rows(mma_backward f32 80 999
  "dq=1 head_dim=64 value_dim=64 rows=64 columns=64 warps=4 options")
_oneflash_mma_rows(mma_fused f32 80 999
  "${fused} head_dim=64 value_dim=64 rows=64 columns=32 warps=4 options")
_oneflash_mma_rows(mma_fused f32 80 100
  "${fused} head_dim=128 value_dim=128 rows=64 columns=32 warps=4 options")
_oneflash_mma_rows(mma_wide_forward f32 80 999 "rows=128 columns=64 warps=8 slice=128 options")
_oneflash_mma_rows(mma_max_scores f32 80 999 "rows=128 columns=64 warps=8 options")
_oneflash_mma_rows(mma_wide_backward f32 80 999
  "dq=1 rows=128 columns=64 warps=8 slice=128 options"
  "dk=1 rows=128 columns=64 warps=8 slice=128 options"
  "dv=1 rows=128 columns=64 warps=8 slice=128 options")
