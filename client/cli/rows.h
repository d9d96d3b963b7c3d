#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "client/cli/commands.h"

namespace stepwell::cli {

// A decimal int64, or a uint64, which stands for the int64 with the same bits.
std::optional<int64_t> ParseId(const std::string& text);

// Prints the rows itself, as they come, since there may be more than memory holds.
Output ShowRows(const Client& client, const Arguments& arguments);

}  // namespace stepwell::cli
