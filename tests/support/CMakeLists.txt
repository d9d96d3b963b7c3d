stepwell_library(support PUBLIC stepwell_base GTest::gmock)
