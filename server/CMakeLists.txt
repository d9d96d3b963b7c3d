foreach(folder net http arbiter optim tables partition rounds replica commit job catalog standby
               backup memlog rpc telemetry app)
  add_subdirectory(${folder})
endforeach()
