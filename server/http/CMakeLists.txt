find_package(CURL 7.87 REQUIRED)
find_package(OpenSSL REQUIRED)
stepwell_library(http PUBLIC stepwell_base
                 PRIVATE CURL::libcurl OpenSSL::Crypto absl::synchronization)
