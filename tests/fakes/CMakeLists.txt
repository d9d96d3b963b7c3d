# Storage on the heap, for tests that run thousands of servers' lives or forge what is stored.
stepwell_library(fakes PUBLIC stepwell_storage)
