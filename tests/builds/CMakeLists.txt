# What scripts/check-builds needs besides the tests. Other builds leave these out.

stepwell_program(kernel-digests SOURCES kernel_digests.cc ../server/optim/fixtures.cc
                 DEPS stepwell_tables)
target_compile_options(kernel-digests PRIVATE -O0)

set_target_properties(kernel-digests PROPERTIES EXCLUDE_FROM_ALL ON)
