# Cross-compiles with zig: -DZIG=<program> -DZIG_TARGET=<triple>, such as aarch64-linux-gnu.2.17.

set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)
if(NOT ZIG_TARGET MATCHES "^(x86_64|aarch64)-(linux|windows|macos)")
  message(FATAL_ERROR "ZIG_TARGET is '${ZIG_TARGET}', but must start with x86_64 or aarch64 and "
                      "go on with -linux, -windows or -macos")
endif()
set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
set(_system_linux Linux)
set(_system_windows Windows)
set(_system_macos Darwin)
set(CMAKE_SYSTEM_NAME ${_system_${CMAKE_MATCH_2}})

# zig compiles its C++ runtime anew for each choice of optimisation and debug information. These flags
# are part of the compiler so that CMake's own probes share one copy with the build. Without -s, the
# result would also hold the build's paths.
set(_flags -target ${ZIG_TARGET} -O3 -s)
set(CMAKE_C_COMPILER ${ZIG} cc ${_flags})
set(CMAKE_CXX_COMPILER ${ZIG} c++ ${_flags})
set(CMAKE_ASM_COMPILER ${ZIG} cc ${_flags})
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)

# zig may answer from its cache, with a precompiled header that is older than the build folder.
set(CMAKE_CXX_FLAGS_INIT "-Xclang -fno-pch-timestamp")
