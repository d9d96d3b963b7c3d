// Text for messages that people read.

#pragma once

#include <cstdint>
#include <string>

namespace stepwell {

// `text` in double quotes, with control characters and invalid UTF-8 escaped and a very long text
// cut short. Every name that a user chose goes through this on its way to an error or a log.
std::string Quoted(const std::string& text);

// Whether `text` is valid UTF-8 without control characters, and so safe to show as it is.
bool IsPrintable(const std::string& text);

// "512 B", "1.5 GiB".
std::string FormatBytes(uint64_t bytes);

}  // namespace stepwell
