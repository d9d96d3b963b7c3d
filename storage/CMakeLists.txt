stepwell_library(storage PUBLIC stepwell_proto)
foreach(folder log volume rocksdb)
  add_subdirectory(${folder})
endforeach()
