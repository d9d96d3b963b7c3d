find_package(OpenSSL REQUIRED)
stepwell_library(rpc PUBLIC stepwell_backup stepwell_catalog stepwell_net stepwell_standby
                 PRIVATE stepwell_memlog stepwell_peer_services gRPC::grpc++
                         gRPC::grpc++_reflection OpenSSL::Crypto spdlog::spdlog)
