find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
# Of the replica folder it needs only headers.
stepwell_library(telemetry PUBLIC stepwell_proto prometheus-cpp::core absl::flat_hash_map
                 PRIVATE stepwell_net nlohmann_json::nlohmann_json OpenSSL::SSL)

file(GLOB page CONFIGURE_DEPENDS page/*)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/page_files.cc)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/page -DOUTPUT=${embedded}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS ${page} embed.cmake
  VERBATIM)
target_sources(stepwell_telemetry PRIVATE ${embedded})
# So that a change to the page recompiles nothing else.
set_source_files_properties(${embedded} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
