stepwell_library(log PUBLIC stepwell_storage)
target_include_directories(stepwell_log SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(stepwell_log PRIVATE XXH_INLINE_ALL)
