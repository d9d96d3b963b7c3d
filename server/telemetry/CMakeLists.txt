find_package(prometheus-cpp CONFIG REQUIRED)
# Of the model folder it needs only the Observer interface, which is a header.
stepwell_library(telemetry PUBLIC stepwell_proto prometheus-cpp::core absl::flat_hash_map
                 PRIVATE Boost::headers)
