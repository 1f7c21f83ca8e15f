file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(oneflash PRIVATE ${sources})

include(${PROJECT_SOURCE_DIR}/cmake/kernels.cmake)
oneflash_embed_kernels(oneflash)
