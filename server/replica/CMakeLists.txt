stepwell_library(replica PUBLIC stepwell_partition stepwell_rounds stepwell_volume
                 PRIVATE absl::cleanup Boost::headers spdlog::spdlog)
