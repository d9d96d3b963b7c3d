find_package(benchmark CONFIG REQUIRED)

stepwell_program(stepwell-bench-kernels SOURCES kernels.cc streaming.cc
                 DEPS stepwell_optim benchmark::benchmark hwy::hwy)
