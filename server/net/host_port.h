#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace stepwell::server {

// An address to listen on or connect to.
struct HostPort {
  // Reads "127.0.0.1:7450", "localhost:0" or "[::1]:7450".
  static absl::StatusOr<HostPort> Parse(const std::string& text);

  std::string ToString() const;
  // Whether only this machine can reach it. Judged by its spelling, without a lookup.
  bool IsLoopback() const;
  // Whether it stands for all of a machine's addresses, and so cannot be connected to.
  bool IsWildcard() const { return host == "0.0.0.0" || host == "::"; }

  std::string host;  // Without brackets.
  int port = 0;      // 0 for any free one.
};

}  // namespace stepwell::server
