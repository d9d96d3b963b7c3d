find_package(RocksDB CONFIG REQUIRED)
stepwell_library(rocksdb PUBLIC stepwell_storage PRIVATE RocksDB::rocksdb-shared spdlog::spdlog)
