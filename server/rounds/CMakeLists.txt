stepwell_library(rounds PUBLIC stepwell_proto)
