#pragma once

#include <optional>
#include <string_view>

namespace stepwell::server {

// The text of the file of that name in page/. embed.cmake writes the definition.
std::optional<std::string_view> PageFile(std::string_view name);

}  // namespace stepwell::server
