stepwell_library(memlog PUBLIC stepwell_formats stepwell_tensor PRIVATE spdlog::spdlog)
