stepwell_library(optim PUBLIC stepwell_proto PRIVATE hwy::hwy)
