stepwell_library(formats PUBLIC stepwell_base stepwell_memlog_messages absl::flat_hash_map
                                absl::function_ref
                         PRIVATE Boost::headers nlohmann_json::nlohmann_json)
add_subdirectory(models)
