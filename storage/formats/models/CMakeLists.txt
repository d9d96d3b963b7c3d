find_package(ZLIB REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
stepwell_library(model_files PUBLIC stepwell_storage
                 PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_include_directories(stepwell_model_files SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(stepwell_model_files PRIVATE XXH_INLINE_ALL)
