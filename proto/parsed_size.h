#pragma once

#include <cstdint>
#include <string>

namespace stepwell {

// Roughly how much memory parsing `bytes` as the message `type_name` would take. Two bytes on the
// wire can become a hundred times that, so a limit on a message's size is no limit on this.
uint64_t EstimateParsedSize(const std::string& type_name, const std::string& bytes);

}  // namespace stepwell
