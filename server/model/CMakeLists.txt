stepwell_library(model PUBLIC stepwell_shard stepwell_rounds stepwell_storage
                 PRIVATE Boost::headers spdlog::spdlog)
