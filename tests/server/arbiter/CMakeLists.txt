# pytest runs tests/standbys, which reaches the arbiters and the HTTP client through this program.
stepwell_program(arbiter-driver SOURCES driver.cc
                 DEPS stepwell_arbiter stepwell_http nlohmann_json::nlohmann_json Threads::Threads)
target_compile_options(arbiter-driver PRIVATE -O0)
