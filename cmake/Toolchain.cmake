# Language level, warnings, and the tools that make a rebuild quick.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# The hot loops are vectorized by hand, so -O3 would only lengthen the build.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# A fused multiply-add rounds once where other CPUs round twice, and bits must not depend on the CPU.
add_compile_options(-ffp-contract=off)

set(STEPWELL_WARNINGS -Wall -Wextra -Wno-missing-field-initializers
                      $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>)
if(STEPWELL_WERROR)
  list(APPEND STEPWELL_WARNINGS -Werror)
endif()

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
                                  ${CCACHE_PROGRAM})
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold STEPWELL_HAVE_MOLD)
if(STEPWELL_HAVE_MOLD)
  add_link_options(-fuse-ld=mold)
endif()
