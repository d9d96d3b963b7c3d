find_package(RocksDB CONFIG REQUIRED)

stepwell_library(migrate PUBLIC stepwell_storage
                 PRIVATE stepwell_volume Boost::headers RocksDB::rocksdb-shared spdlog::spdlog)
target_include_directories(stepwell_migrate SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(stepwell_migrate PRIVATE XXH_INLINE_ALL)
