stepwell_library(optim PUBLIC stepwell_proto PRIVATE hwy::hwy)
# It uses specializations that the optimizers' own files define, and so cannot come before them.
set_source_files_properties(optimizers.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A rule tests its options inside the loop. This has GCC make a loop for each mix of them.
set(unswitch -funswitch-loops --param=max-unswitch-insns=1000)
target_compile_options(stepwell_optim PRIVATE "$<$<CXX_COMPILER_ID:GNU>:${unswitch}>")
