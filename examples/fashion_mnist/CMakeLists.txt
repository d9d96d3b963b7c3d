find_package(Eigen3 CONFIG QUIET)
find_package(ZLIB QUIET)
if(NOT TARGET Eigen3::Eigen OR NOT TARGET ZLIB::ZLIB)
  message(STATUS "Not building the fashion-mnist example, which needs Eigen 3.4 and zlib")
  return()
endif()

stepwell_program(fashion-mnist SOURCES dataset.cc main.cc mlp.cc progress.cc
                               DEPS stepwell::client absl::str_format Eigen3::Eigen ZLIB::ZLIB)

# Eigen picks its instructions when it is compiled, and the example usually runs where it is built.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-march=native STEPWELL_HAVE_MARCH_NATIVE)
if(STEPWELL_NATIVE_EXAMPLES AND STEPWELL_HAVE_MARCH_NATIVE)
  set(native -march=native)
endif()
set(eigen_options -O3 ${native}
                  # GCC 12 warns about its own AVX-512 intrinsics.
                  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
set_source_files_properties(mlp.cc PROPERTIES COMPILE_OPTIONS "${eigen_options}")
