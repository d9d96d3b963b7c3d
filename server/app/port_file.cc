#include "server/app/port_file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <string>
#include <system_error>

#include "base/errors.h"
#include "base/text.h"

namespace stepwell::server {

absl::Status WritePortFile(const std::filesystem::path& path, const HostPort& rpc,
                           const HostPort& admin) {
  const auto failure = [&](const std::string& reason) {
    return InvalidArgument("cannot write the port file ", Quoted(path), ": ", reason);
  };
  // The rename would replace a device, such as /dev/null, and not write to it.
  if (std::error_code missing; std::filesystem::is_other(path, missing)) {
    return failure("it is not a regular file");
  }

  const std::string draft = absl::StrCat(path.string(), ".", getpid(), ".tmp");
  std::ofstream file(draft);
  file << rpc.ToString() << '\n' << admin.ToString() << '\n';
  file.close();
  // It holds no secret, and whoever waits for it may be another user.
  if (file) chmod(draft.c_str(), S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH);
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return absl::OkStatus();

  const std::string reason = std::generic_category().message(errno);
  std::remove(draft.c_str());
  return failure(reason);
}

}  // namespace stepwell::server
