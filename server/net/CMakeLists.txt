stepwell_library(net PUBLIC stepwell_base Boost::headers PRIVATE spdlog::spdlog)
