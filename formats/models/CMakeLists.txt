find_package(ZLIB REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_path(CBOR_INCLUDE_DIR cbor.h REQUIRED)
find_library(CBOR_LIBRARY cbor REQUIRED)
stepwell_library(model_files PUBLIC stepwell_storage
                 PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB ${CBOR_LIBRARY} absl::flat_hash_set)
target_include_directories(stepwell_model_files SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR}
                                                             ${CBOR_INCLUDE_DIR})
# At -Og, GCC cannot do the inlining that XXH3 would otherwise force.
target_compile_definitions(stepwell_model_files PRIVATE XXH_INLINE_ALL XXH_NO_INLINE_HINTS)
