stepwell_library(log PUBLIC stepwell_storage)
