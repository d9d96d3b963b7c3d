find_package(OpenSSL REQUIRED)

stepwell_library(backup PUBLIC stepwell_catalog stepwell_backup_messages
                 PRIVATE stepwell_http stepwell_net absl::cleanup Boost::headers OpenSSL::Crypto
                         spdlog::spdlog)
target_include_directories(stepwell_backup SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(stepwell_backup PRIVATE XXH_INLINE_ALL XXH_NO_INLINE_HINTS)
