stepwell_library(storage PUBLIC stepwell_proto)
add_subdirectory(formats)
add_subdirectory(rocksdb)
