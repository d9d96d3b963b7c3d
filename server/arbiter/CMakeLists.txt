stepwell_library(arbiter PUBLIC stepwell_base
                 PRIVATE stepwell_http stepwell_net stepwell_proto stepwell_etcd_messages
                         gRPC::grpc++ nlohmann_json::nlohmann_json)
