add_subdirectory(cpp)
if(STEPWELL_BUILD_SERVER)
  add_subdirectory(cli)
endif()
