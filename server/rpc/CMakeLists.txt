find_package(OpenSSL REQUIRED)
stepwell_library(rpc PUBLIC stepwell_catalog stepwell_net
                 PRIVATE stepwell_memlog gRPC::grpc++ gRPC::grpc++_reflection
                         OpenSSL::Crypto spdlog::spdlog)
