stepwell_library(tables PUBLIC stepwell_optim stepwell_storage absl::flat_hash_map absl::flat_hash_set)
