# What scripts/check-builds needs besides the tests. Other builds leave these out.

stepwell_program(kernel-digests SOURCES kernel_digests.cc ../server/optim/fixtures.cc
                 DEPS stepwell_tables)
target_compile_options(kernel-digests PRIVATE -O0)

# Each function that the file wraps is named to the linker of whatever links this.
add_library(visible_locks OBJECT visible_locks.cc)
target_compile_options(visible_locks PRIVATE ${STEPWELL_WARNINGS})
target_link_libraries(visible_locks PUBLIC absl::synchronization)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS visible_locks.cc)
file(READ visible_locks.cc text)
string(REGEX MATCHALL "_ZNK?4absl[A-Za-z0-9_]+" wrapped "${text}")
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
target_link_options(visible_locks INTERFACE ${wrapped})

set_target_properties(kernel-digests visible_locks PROPERTIES EXCLUDE_FROM_ALL ON)
