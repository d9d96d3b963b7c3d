# find_package(stepwell) defines stepwell::client, a static library.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(absl CONFIG)
# Debian's protobuf has no config file; recent releases work only through theirs.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_dependency(Protobuf MODULE)
endif()
find_dependency(gRPC CONFIG)
find_dependency(hwy CONFIG)
find_dependency(OpenSSL)
find_dependency(zstd CONFIG)

include(${CMAKE_CURRENT_LIST_DIR}/stepwellTargets.cmake)
