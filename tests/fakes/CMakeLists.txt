# Storage on the heap, for tests that run thousands of servers' lives or forge what is stored.
stepwell_library(fakes PUBLIC stepwell_storage)

# The disk is apart, since the log's tests need nothing else.
get_target_property(sources stepwell_fakes SOURCES)
list(FILTER sources EXCLUDE REGEX "/faulty_file_system")
set_target_properties(stepwell_fakes PROPERTIES SOURCES "${sources}")
add_library(stepwell_faulty_files STATIC faulty_file_system.cc)
target_compile_options(stepwell_faulty_files PRIVATE ${STEPWELL_WARNINGS})
target_link_libraries(stepwell_faulty_files PUBLIC stepwell_storage)
