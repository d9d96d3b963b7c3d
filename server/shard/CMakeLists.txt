stepwell_library(shard PUBLIC stepwell_optim absl::flat_hash_set PRIVATE Boost::headers)
