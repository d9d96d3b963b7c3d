foreach(folder net optim tables partition rounds replica commit job catalog memlog rpc telemetry app)
  add_subdirectory(${folder})
endforeach()
