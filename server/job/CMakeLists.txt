stepwell_library(job PUBLIC stepwell_commit PRIVATE absl::cleanup spdlog::spdlog)
