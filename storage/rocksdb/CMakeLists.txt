find_package(RocksDB CONFIG REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

stepwell_library(rocksdb PUBLIC stepwell_storage
                 PRIVATE absl::cleanup Boost::headers RocksDB::rocksdb-shared spdlog::spdlog)
target_include_directories(stepwell_rocksdb SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(stepwell_rocksdb PRIVATE XXH_INLINE_ALL)
