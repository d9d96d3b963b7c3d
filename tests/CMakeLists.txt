find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_subdirectory(support)

stepwell_test(base stepwell_base)
stepwell_test(tensor stepwell_tensor hwy::hwy)
stepwell_test(proto stepwell_proto gRPC::grpc++)
stepwell_test(storage stepwell_rocksdb stepwell_support)
stepwell_test(server/optim stepwell_optim hwy::hwy nlohmann_json::nlohmann_json)
stepwell_test(server/shard stepwell_shard stepwell_support)
stepwell_test(server/rounds stepwell_rounds)
stepwell_test(server/model stepwell_model stepwell_rocksdb stepwell_support)
