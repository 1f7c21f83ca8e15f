# Every GPU kernel. The build compiles these rows, and the host chooses among them.
#
# oneflash_kernels(<family> KERNEL <struct> LAYOUT <struct> SOURCE <header> LAYOUT_SOURCE <header>
#                  SM <least> <greatest> [EXCEPT <architecture>...] [HOT] [AMPERE] [SPARE] [SMALL]
#                  [DTYPES <type>...] [MOST_REGISTERS <count>] [FEATURES <name>...] [TAG <word>]
#                  [SPECS "<field>=<value> ..."...])
#
# One kernel is built for each type and spec; the fields are those of KernelSpec. FEATURES are all
# that it serves, from core/features.h: a call with any other goes elsewhere, or is refused. TAG ends
# its name. SM bounds the architectures that it is built for. A HOT kernel fails the build if it
# spills registers. An AMPERE kernel uses nothing newer than sm_80, so one PTX serves all later chips
# and halves its build. A SPARE one is left out of a release for the rarest chips. A SMALL one is
# left out for the chips with 227 KB of shared memory, which have an earlier row.

# What core/sequence.h and core/visibility.h do for any kernel, and the sinks, which only end a row.
set(sequences window sinks varlen_q packed_k seqused_k)
set(appended append packed_append rotary)  # another kernel has written the new keys
set(caches ${appended} cache_batch_idx cache_leftpad)
# These, and "score_mods" (core/score_mod.h), have a price in registers.
set(masks mask block_mask dropout chunk)  # another kernel has put `mask` into tiles

include(${CMAKE_CURRENT_LIST_DIR}/common/manifest.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/decode/manifest.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/sm90/manifest.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/wgmma/manifest.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/mma/manifest.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/simt/manifest.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/layers/manifest.cmake)

# For tuning: a file of further rows, to race against the usual ones.
if(ONEFLASH_EXTRA_MANIFEST)
  include(${ONEFLASH_EXTRA_MANIFEST})
endif()
