find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_subdirectory(support)
add_subdirectory(fakes)
add_subdirectory(builds)

stepwell_test(base stepwell_base)
stepwell_test(tensor stepwell_tensor hwy::hwy)
find_package(zstd CONFIG REQUIRED)
stepwell_test(proto stepwell_proto gRPC::grpc++ zstd::libzstd_shared)
find_package(RocksDB CONFIG REQUIRED)
stepwell_test(storage stepwell_model_files stepwell_rocksdb stepwell_fakes
              stepwell_support spdlog::spdlog RocksDB::rocksdb-shared)
stepwell_test(log stepwell_volume stepwell_faulty_files)
stepwell_test(migrate stepwell_migrate stepwell_volume stepwell_rocksdb stepwell_support
              spdlog::spdlog RocksDB::rocksdb-shared)
stepwell_test(formats stepwell_formats)
stepwell_test(server/memlog stepwell_memlog stepwell_partition)
stepwell_test(server/optim stepwell_partition hwy::hwy nlohmann_json::nlohmann_json)
stepwell_test(server/partition stepwell_partition stepwell_support)
stepwell_test(server/tables stepwell_tables stepwell_rocksdb stepwell_fakes stepwell_support)
stepwell_test(server/rounds stepwell_rounds)
stepwell_test(server/catalog stepwell_catalog stepwell_rocksdb stepwell_fakes stepwell_faulty_files
              stepwell_support)
add_subdirectory(server/arbiter)
add_subdirectory(server/backup)
stepwell_test(simulation OPTIMIZED stepwell_catalog stepwell_standby stepwell_fakes
              stepwell_faulty_files spdlog::spdlog)
stepwell_test(server/telemetry stepwell_telemetry Boost::headers)
stepwell_test(server/rpc stepwell_rpc)
stepwell_test(server/app stepwell_app)
stepwell_test(e2e stepwell_client stepwell_live_server stepwell_volume stepwell_proto gRPC::grpc++)
stepwell_test(client stepwell_client stepwell_proto stepwell_live_server absl::cleanup
              nlohmann_json::nlohmann_json)
add_dependencies(client_test stepwell)

# pytest runs tests/conformance, which reaches the C++ client through this program.
stepwell_program(conformance-driver-cpp
                 SOURCES conformance/driver/arguments.cc conformance/driver/main.cc
                 DEPS stepwell::client nlohmann_json::nlohmann_json)
target_compile_options(conformance-driver-cpp PRIVATE -O1)

add_subdirectory(fuzz/targets)
stepwell_test(fuzz/seeds stepwell_fuzz_targets)

# Without libFuzzer these are only compiled, so that they cannot fall behind the code. The first is
# apart from the other targets because CI runs it, and has no time to instrument the whole server.
add_library(model_file_fuzzer OBJECT fuzz/model_file_fuzzer.cc)
target_link_libraries(model_file_fuzzer PUBLIC stepwell_model_files)
add_library(fuzzer OBJECT fuzz/fuzzer.cc)
target_link_libraries(fuzzer PUBLIC stepwell_fuzz_targets spdlog::spdlog)
# The mutator is not what is being tested.
target_compile_options(fuzzer PRIVATE ${STEPWELL_WARNINGS} -O0 -fno-sanitize=all)
if(STEPWELL_FUZZ)
  add_executable(model-file-fuzzer $<TARGET_OBJECTS:model_file_fuzzer>)
  target_link_libraries(model-file-fuzzer PRIVATE stepwell_model_files -fsanitize=fuzzer)
  add_executable(stepwell-fuzzer)
  target_link_libraries(stepwell-fuzzer PRIVATE fuzzer -fsanitize=fuzzer)
endif()
