#pragma once

#include <cstdint>

namespace stepwell::storage {

// Goes up with any change to what is stored, or to the arithmetic that replays a log.
inline constexpr uint32_t kFormatVersion = 2;

}  // namespace stepwell::storage
