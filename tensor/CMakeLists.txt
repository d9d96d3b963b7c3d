stepwell_library(tensor PUBLIC stepwell_base absl::flat_hash_map absl::inlined_vector
                 PRIVATE hwy::hwy)
