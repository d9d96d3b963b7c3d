#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace stepwell {

// Given in place of a CA's file, this trusts the operating system's CAs.
inline constexpr const char* kSystemRoots = "system";

// How a client verifies a server, and identifies itself to it. The files are PEM, and are read for
// each new channel.
struct Credentials {
  bool tls() const { return !ca.empty() || !cert.empty(); }

  // InvalidArgument, naming the file, unless all of them can be used.
  absl::Status Check() const;

  std::filesystem::path ca;
  std::filesystem::path cert;
  std::filesystem::path key;
  // Asked for each call, on any thread. Null or empty for none.
  std::function<std::string()> token;
};

// Whether `token` could be sent in a header. It says nothing of whether any server would take it.
bool IsWellFormedToken(const std::string& token);

}  // namespace stepwell
