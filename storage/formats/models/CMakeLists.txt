find_package(ZLIB REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
stepwell_library(model_files PUBLIC stepwell_storage
                 PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_include_directories(stepwell_model_files SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# At -Og, GCC cannot do the inlining that XXH3 would otherwise force.
target_compile_definitions(stepwell_model_files PRIVATE XXH_INLINE_ALL XXH_NO_INLINE_HINTS)
