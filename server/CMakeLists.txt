foreach(folder optim shard rounds model rpc telemetry app)
  add_subdirectory(${folder})
endforeach()
