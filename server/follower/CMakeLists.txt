stepwell_library(follower PUBLIC stepwell_model PRIVATE spdlog::spdlog)
