#pragma once

#include <cstdio>
#include <cstdlib>

namespace stepwell {

[[noreturn]] inline void CheckFailed(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: broken invariant: %s\n", file, line, condition);
  std::abort();
}

}  // namespace stepwell

// Aborts, in every build type, if an invariant is broken. Never for what a client, a file or a
// disk can cause: those get an absl::Status.
#define STEPWELL_CHECK(condition) \
  ((condition) ? void() : ::stepwell::CheckFailed(__FILE__, __LINE__, #condition))
