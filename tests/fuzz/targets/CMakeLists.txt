find_package(OpenSSL REQUIRED)
stepwell_library(fuzz_targets PUBLIC stepwell_proto
                 PRIVATE stepwell_app stepwell_rpc stepwell_formats stepwell_fakes
                         stepwell_log stepwell_faulty_files stepwell_telemetry gRPC::grpc++
                         nlohmann_json::nlohmann_json OpenSSL::SSL zstd::libzstd_shared)
if(NOT STEPWELL_FUZZ)
  target_compile_options(stepwell_fuzz_targets PRIVATE -O0)
endif()
