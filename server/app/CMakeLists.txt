find_package(tomlplusplus CONFIG REQUIRED)
stepwell_library(
  app
  PUBLIC stepwell_arbiter stepwell_backup stepwell_net stepwell_proto
  PRIVATE stepwell_memlog stepwell_migrate stepwell_rpc stepwell_rocksdb stepwell_telemetry
          stepwell_volume gRPC::grpc++ CLI11::CLI11
          tomlplusplus::tomlplusplus nlohmann_json::nlohmann_json spdlog::spdlog)
stepwell_program(stepwell-server SOURCES main.cc DEPS stepwell_app spdlog::spdlog)
