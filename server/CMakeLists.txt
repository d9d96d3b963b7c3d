foreach(folder optim shard rounds model follower rpc telemetry app)
  add_subdirectory(${folder})
endforeach()
