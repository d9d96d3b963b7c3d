# What `cmake --install` installs. The components are `programs`, `development` (the C++ client) and
# `service`, which writes to /etc and so is installed only when it is named.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# A static library needs those that it links, private or not, so they are installed with it.
function(stepwell_install_library target)
  get_target_property(installed ${target} EXPORT_NAME)
  if(installed)
    return()
  endif()
  string(REGEX REPLACE "^stepwell_" "" name ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS ${target} EXPORT stepwellTargets
          ARCHIVE COMPONENT development
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  get_target_property(dependencies ${target} LINK_LIBRARIES)
  list(FILTER dependencies INCLUDE REGEX "^stepwell_")
  foreach(dependency ${dependencies})
    stepwell_install_library(${dependency})
  endforeach()
endfunction()

stepwell_install_library(stepwell_client)
install(DIRECTORY client/cpp/include/ TYPE INCLUDE COMPONENT development)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/stepwell)
write_basic_package_version_file(stepwellConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT stepwellTargets NAMESPACE stepwell:: DESTINATION ${config_dir} COMPONENT development)
install(FILES cmake/stepwellConfig.cmake ${PROJECT_BINARY_DIR}/stepwellConfigVersion.cmake
        DESTINATION ${config_dir} COMPONENT development)

if(STEPWELL_BUILD_SERVER)
  install(TARGETS stepwell-server stepwell COMPONENT programs)
  install(PROGRAMS deploy/bin/stepwell-secrets TYPE BIN COMPONENT programs)
  install(FILES deploy/debian/stepwell.service DESTINATION lib/systemd/system
          COMPONENT service EXCLUDE_FROM_ALL)
  install(FILES deploy/debian/server.toml DESTINATION /etc/stepwell
          COMPONENT service EXCLUDE_FROM_ALL)
endif()
