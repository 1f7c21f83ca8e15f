file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(oneflash PRIVATE ${sources})
