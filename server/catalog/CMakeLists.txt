stepwell_library(catalog PUBLIC stepwell_job PRIVATE absl::cleanup spdlog::spdlog)
