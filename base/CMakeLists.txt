stepwell_library(base PUBLIC absl::status absl::statusor absl::strings absl::str_format
                             absl::synchronization absl::time)
target_compile_definitions(stepwell_base PUBLIC STEPWELL_VERSION="${PROJECT_VERSION}")
