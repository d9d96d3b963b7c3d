# A project that uses the C++ client: from STEPWELL_GIT_URL if that is set, or else as installed.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES C CXX)

if(STEPWELL_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(stepwell GIT_REPOSITORY ${STEPWELL_GIT_URL} GIT_TAG ${STEPWELL_GIT_TAG})
  FetchContent_MakeAvailable(stepwell)
else()
  find_package(stepwell 0.1 CONFIG REQUIRED)
endif()

add_executable(one-step one_step.cpp)
target_link_libraries(one-step PRIVATE stepwell::client)
