# Libraries that more than one folder uses. Debian 12's versions are the floor.

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
# Recent releases deprecate MutexLock(&mu) and Lock() for spellings that Debian's does not have.
if(absl_VERSION VERSION_GREATER_EQUAL 20250814)
  list(APPEND STEPWELL_WARNINGS -Wno-deprecated-declarations)
endif()

# Debian's protobuf has no config file; recent releases work only through theirs.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)

# The C++ client needs only those above, which stepwellConfig.cmake finds too.
if(STEPWELL_BUILD_SERVER)
  find_package(Boost 1.74 CONFIG REQUIRED)
  find_package(spdlog CONFIG REQUIRED)
  find_package(CLI11 CONFIG REQUIRED)
  find_package(nlohmann_json CONFIG REQUIRED)
endif()
