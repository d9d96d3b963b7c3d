stepwell_library(partition PUBLIC stepwell_tables absl::flat_hash_set PRIVATE stepwell_net)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
target_include_directories(stepwell_partition SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# At -Og, GCC cannot do the inlining that XXH3 would otherwise force.
target_compile_definitions(stepwell_partition PRIVATE XXH_INLINE_ALL XXH_NO_INLINE_HINTS)
