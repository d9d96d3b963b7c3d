#pragma once

#include <cstdint>

namespace stepwell {

// A worker is left behind, and not just unlucky, once this many of its pushes in a row have been
// turned away. The log, the status page and `stepwell status` then name it.
inline constexpr uint64_t kLatePushesToBeLeftBehind = 3;

}  // namespace stepwell
