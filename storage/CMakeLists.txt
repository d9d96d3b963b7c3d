find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

stepwell_library(storage PUBLIC stepwell_proto)
target_include_directories(stepwell_storage SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
foreach(folder log volume rocksdb migrate)
  add_subdirectory(${folder})
endforeach()
