stepwell_library(rpc PUBLIC stepwell_model
                 PRIVATE stepwell_service gRPC::grpc++_reflection spdlog::spdlog)
