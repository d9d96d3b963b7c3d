cmake_minimum_required(VERSION 3.22)
project(
  stepwell
  VERSION 0.2.0
  DESCRIPTION "A parameter and optimizer server that survives kill -9"
  LANGUAGES C CXX)

include(CMakeDependentOption)
option(STEPWELL_BUILD_SERVER "Build the server and the stepwell command, besides the C++ client"
       ${PROJECT_IS_TOP_LEVEL})
cmake_dependent_option(STEPWELL_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL}
                       STEPWELL_BUILD_SERVER OFF)
cmake_dependent_option(STEPWELL_BUILD_BENCH "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL}
                       STEPWELL_BUILD_SERVER OFF)
option(STEPWELL_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(STEPWELL_NATIVE_EXAMPLES "Build the examples for this machine's CPU only" ON)
option(STEPWELL_INSTALL "Make install rules" ${PROJECT_IS_TOP_LEVEL})
option(STEPWELL_UNITY_BUILD "Compile the files of a folder together" ON)
option(STEPWELL_FUZZ "Link the fuzzers with libFuzzer, which needs Clang" OFF)
option(STEPWELL_WERROR "Treat compiler warnings as errors" OFF)

# pip builds the server's wheel with a Python environment on PATH. One made by conda has its own
# Abseil and Protobuf, which do not match the system's gRPC.
if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
endif()

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

add_subdirectory(base)
add_subdirectory(tensor)
add_subdirectory(proto EXCLUDE_FROM_ALL) # Only the messages that something links.
if(STEPWELL_BUILD_SERVER)
  add_subdirectory(storage)
  add_subdirectory(formats)
  add_subdirectory(server)
endif()
add_subdirectory(client)

if(STEPWELL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(STEPWELL_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(STEPWELL_BUILD_BENCH)
  add_subdirectory(bench)
endif()

if(STEPWELL_INSTALL)
  include(cmake/Install.cmake)
  if(STEPWELL_BUILD_SERVER AND PROJECT_IS_TOP_LEVEL)
    include(cmake/Package.cmake)
  endif()
endif()
