#include "base/text_file.h"

#include <array>
#include <cerrno>
#include <fstream>
#include <iterator>
#include <sstream>
#include <system_error>

#include "absl/strings/match.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_stream.h"

namespace stepwell {

absl::StatusOr<std::string> ReadSmallFile(const std::filesystem::path& path) {
  constexpr size_t kLargestFile = 1 << 20;
  std::string bytes;
  std::ifstream file(path, std::ios::binary);
  for (std::array<char, 4096> block{}; file.good() && bytes.size() <= kLargestFile;) {
    file.read(block.data(), block.size());
    bytes.append(block.data(), file.gcount());
  }
  if (bytes.size() > kLargestFile) return InvalidArgument("it is over ", FormatBytes(kLargestFile));
  if (!file.eof()) return InvalidArgument(std::generic_category().message(errno));
  return bytes;
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string whole, ReadSmallFile(path));
  std::stringbuf bytes(whole);
  TextStream stream(bytes);
  std::string text(std::istreambuf_iterator<char>(&stream), {});
  if (absl::StrContains(text, '\0')) return InvalidArgument("it is not text; save it as UTF-8");
  return text;
}

}  // namespace stepwell
