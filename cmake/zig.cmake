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

set(CMAKE_C_COMPILER ${ZIG} cc -target ${ZIG_TARGET})
set(CMAKE_CXX_COMPILER ${ZIG} c++ -target ${ZIG_TARGET})
set(CMAKE_ASM_COMPILER ${ZIG} cc -target ${ZIG_TARGET})
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)

# zig adds debug information unless told not to, and that holds the build's paths.
set(CMAKE_CXX_FLAGS_INIT -g0)
set(CMAKE_SHARED_LINKER_FLAGS_INIT -s)
