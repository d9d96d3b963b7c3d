stepwell_library(volume PUBLIC stepwell_log)
