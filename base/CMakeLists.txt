stepwell_library(base PUBLIC absl::status absl::statusor absl::strings absl::str_format
                             absl::synchronization absl::time)
target_compile_definitions(stepwell_base PUBLIC STEPWELL_VERSION="${PROJECT_VERSION}")
find_path(RAPIDJSON_INCLUDE_DIR rapidjson/encodedstream.h REQUIRED) # For its Unicode encodings.
target_include_directories(stepwell_base SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})
