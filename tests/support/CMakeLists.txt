stepwell_library(support PUBLIC stepwell_base GTest::gmock Threads::Threads)
target_compile_definitions(stepwell_support
                           PRIVATE STEPWELL_PROGRAM_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_compile_options(stepwell_support PRIVATE -O0)

# For tests that use ServerProcess. The others do not wait for the server to be built.
add_library(stepwell_live_server INTERFACE)
target_link_libraries(stepwell_live_server INTERFACE stepwell_support)
if(TARGET stepwell-server)
  add_dependencies(stepwell_live_server stepwell-server)
endif()
