#include "server/arbiter/secret_file.h"

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"

namespace stepwell::server {

absl::StatusOr<std::string> ReadSecretLine(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string line, ReadTextFile(path));
  line.erase(line.find_last_not_of("\r\n") + 1);
  if (line.empty()) return InvalidArgument("it is empty");
  if (!IsPrintable(line)) return InvalidArgument("it is not one line of text");
  return line;
}

}  // namespace stepwell::server
