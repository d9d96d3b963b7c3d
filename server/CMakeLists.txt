foreach(folder optim tables shard rounds model follower memlog rpc telemetry app)
  add_subdirectory(${folder})
endforeach()
