stepwell_library(rpc PUBLIC stepwell_follower
                 PRIVATE gRPC::grpc++ gRPC::grpc++_reflection spdlog::spdlog)
