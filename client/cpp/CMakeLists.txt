stepwell_library(client PUBLIC absl::status absl::statusor absl::time
                        PRIVATE stepwell_proto gRPC::grpc++ absl::flat_hash_map absl::flat_hash_set
                                absl::function_ref absl::synchronization)
target_include_directories(stepwell_client
                           PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(stepwell_client PUBLIC cxx_std_20)
add_library(stepwell::client ALIAS stepwell_client)
