// `stepwell memlog`.

#pragma once

#include <limits>
#include <string>

#include "client/cli/commands.h"

namespace stepwell::cli {

struct MemlogArguments {
  std::string file;  // "-" for standard input.
  std::string timeline;
  bool json = false;
  bool skip_damage = false;
  bool follow = false;
  double seconds = std::numeric_limits<double>::infinity();
};

// Needs no server.
Output ReportMemoryLog(const MemlogArguments& arguments);

// Prints the events of the server at `address` as they come, as lines.
Output FollowMemoryLog(const std::string& address, const ConnectOptions& options,
                       const MemlogArguments& arguments);

}  // namespace stepwell::cli
