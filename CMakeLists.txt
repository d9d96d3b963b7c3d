cmake_minimum_required(VERSION 3.22)
project(
  stepwell
  VERSION 0.1.0
  DESCRIPTION "A parameter and optimizer server that survives kill -9"
  LANGUAGES C CXX)

option(STEPWELL_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(STEPWELL_BUILD_EXTRAS "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(STEPWELL_UNITY_BUILD "Compile the files of a folder together" ON)
option(STEPWELL_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

add_subdirectory(base)
add_subdirectory(tensor)
add_subdirectory(proto)
add_subdirectory(storage)
add_subdirectory(server)
add_subdirectory(client)

if(STEPWELL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(STEPWELL_BUILD_EXTRAS)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
