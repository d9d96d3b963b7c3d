stepwell_library(optim PUBLIC stepwell_proto PRIVATE hwy::hwy)
# It uses specializations that the optimizers' own files define, and so cannot come before them.
set_source_files_properties(optimizers.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
