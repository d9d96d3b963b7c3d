stepwell_program(stepwell SOURCES commands.cc export.cc export_rows.cc export_target.cc
                                  file_pieces.cc files.cc import.cc import_files.cc inspect.cc
                                  json.cc main.cc memlog.cc memlog_report.cc progress.cc rows.cc
                                  tables.cc
                          DEPS stepwell_client stepwell_base stepwell_formats stepwell_model_files
                               gRPC::grpc++ CLI11::CLI11 nlohmann_json::nlohmann_json)
