// The edition of the protocol that this code speaks. See GetClusterResponse.

#pragma once

#include <cstdint>

namespace stepwell {

inline constexpr uint32_t kEdition = 1;

}  // namespace stepwell
