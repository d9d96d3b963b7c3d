stepwell_library(standby PUBLIC stepwell_commit stepwell_arbiter PRIVATE spdlog::spdlog)
