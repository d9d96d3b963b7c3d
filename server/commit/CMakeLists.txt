stepwell_library(commit PUBLIC stepwell_replica PRIVATE absl::cleanup spdlog::spdlog)
