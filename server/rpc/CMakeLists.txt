stepwell_library(rpc PUBLIC stepwell_model
                 PRIVATE gRPC::grpc++ gRPC::grpc++_reflection spdlog::spdlog)
