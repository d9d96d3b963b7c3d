#include "server/backup/object_store.h"

#include <cstdlib>

#include "absl/strings/match.h"
#include "base/errors.h"
#include "base/text.h"
#include "server/backup/directory_store.h"
#include "server/backup/s3_store.h"

namespace stepwell::server {

absl::StatusOr<std::unique_ptr<ObjectStore>> OpenObjectStore(const std::string& location,
                                                             bool insecure,
                                                             const absl::Notification& cancelled) {
  if (!IsPrintable(location)) return InvalidArgument("it has characters that cannot be printed");
  if (location.starts_with(kS3Scheme)) {
    const auto variables = [](const char* name) {
      const char* value = std::getenv(name);
      return std::string(value == nullptr ? "" : value);
    };
    return OpenS3Store(location, insecure, variables, cancelled);
  }
  // A mistyped bucket must not become a directory on the server's own disk.
  if (absl::StrContains(location, "://") || absl::StartsWithIgnoreCase(location, "s3:")) {
    return InvalidArgument("give s3://BUCKET/PREFIX, or the path of a directory");
  }
  return NewDirectoryStore(location, cancelled);
}

}  // namespace stepwell::server
