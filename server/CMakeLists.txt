foreach(folder net optim tables shard rounds model follower memlog rpc telemetry app)
  add_subdirectory(${folder})
endforeach()
