find_package(benchmark CONFIG REQUIRED)

stepwell_program(stepwell-bench-kernels SOURCES kernels.cc streaming.cc
                 DEPS stepwell_optim stepwell_partition benchmark::benchmark hwy::hwy)
stepwell_program(stepwell-bench-worker SOURCES worker.cc
                 DEPS stepwell::client stepwell_base nlohmann_json::nlohmann_json)
