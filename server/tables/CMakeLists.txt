stepwell_library(tables PUBLIC stepwell_optim stepwell_storage Boost::headers absl::flat_hash_map absl::flat_hash_set
                 PRIVATE spdlog::spdlog)
