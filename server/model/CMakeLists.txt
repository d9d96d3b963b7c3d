stepwell_library(model PUBLIC stepwell_shard stepwell_rounds stepwell_storage
                 PRIVATE absl::cleanup Boost::headers spdlog::spdlog)
