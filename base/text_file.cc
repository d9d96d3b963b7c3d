#include "base/text_file.h"

#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/errors.h"
#include "base/text.h"

namespace stepwell {

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  constexpr size_t kLargestFile = 1 << 20;
  std::string text;
  std::ifstream file(path, std::ios::binary);
  for (std::array<char, 4096> block{}; file.good() && text.size() <= kLargestFile;) {
    file.read(block.data(), block.size());
    text.append(block.data(), file.gcount());
  }
  if (text.size() > kLargestFile) return InvalidArgument("it is over ", FormatBytes(kLargestFile));
  if (!file.eof()) return InvalidArgument(std::generic_category().message(errno));
  if (absl::StrContains(text, '\0')) return InvalidArgument("it is not UTF-8; save it as UTF-8");
  return std::string(absl::StripPrefix(text, "\xef\xbb\xbf"));
}

}  // namespace stepwell
