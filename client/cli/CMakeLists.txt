stepwell_program(stepwell SOURCES commands.cc json.cc main.cc memlog.cc memlog_report.cc tables.cc
                          DEPS stepwell_client stepwell_base stepwell_formats stepwell_proto
                               gRPC::grpc++ CLI11::CLI11 nlohmann_json::nlohmann_json)
