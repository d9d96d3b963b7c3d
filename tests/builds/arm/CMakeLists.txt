# kernel-digests for AArch64, from the project's own folders and flags. It is a project by itself so
# that it needs no gRPC or RocksDB for that CPU. scripts/check-builds builds and runs it.

cmake_minimum_required(VERSION 3.22)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(stepwell_arm VERSION 0 LANGUAGES CXX)

get_filename_component(PROJECT_SOURCE_DIR ../../.. ABSOLUTE)
set(STEPWELL_UNITY_BUILD ON)
include(${PROJECT_SOURCE_DIR}/cmake/Toolchain.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/Targets.cmake)

find_program(Protobuf_PROTOC_EXECUTABLE protoc REQUIRED)
set(CMAKE_FIND_ROOT_PATH ${ARM_SYSROOT})
foreach(kind INCLUDE LIBRARY PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()
set(Protobuf_USE_STATIC_LIBS ON) # The shared one would need zlib.
find_package(Protobuf MODULE REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)

# Stands in for proto/, with the messages that the kernels read.
set(protos ${PROJECT_SOURCE_DIR}/proto/stepwell/v1/optimizer.proto
           ${PROJECT_SOURCE_DIR}/proto/stepwell/v1/tensor.proto)
set(generated stepwell/v1/optimizer.pb.cc stepwell/v1/tensor.pb.cc)
add_custom_command(OUTPUT ${generated} DEPENDS ${protos}
                   COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto --cpp_out=. ${protos})
add_library(stepwell_proto STATIC ${generated})
target_compile_options(stepwell_proto PRIVATE -O0)
target_include_directories(stepwell_proto SYSTEM PUBLIC ${PROJECT_BINARY_DIR})
target_link_libraries(stepwell_proto PUBLIC stepwell_tensor protobuf::libprotobuf)

foreach(folder base tensor server/optim)
  add_subdirectory(${PROJECT_SOURCE_DIR}/${folder} ${folder})
endforeach()
add_library(stepwell_tables STATIC ${PROJECT_SOURCE_DIR}/server/tables/row_initializer.cc)
target_link_libraries(stepwell_tables PUBLIC stepwell_optim)

add_subdirectory(.. builds)
