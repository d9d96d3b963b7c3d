stepwell_library(shard PUBLIC stepwell_tables absl::flat_hash_set PRIVATE stepwell_net)
