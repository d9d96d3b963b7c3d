#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/telemetry/admin_pages.h"

namespace stepwell::fuzz {

// How a server guards its admin port.
enum class Guard : uint8_t { kNone, kTokens, kTokensAndTls, kClientCertificates };

// The tokens of such a server. None ends with another.
inline constexpr const char* kTokenForAll = "token-for-every-model";
inline constexpr const char* kTokenForTeam = "token-for-the-team-alone";
inline constexpr const char* kTokenForPeers = "token-for-other-servers";
inline constexpr const char* kTeamPrefix = "team/";

// One connection to the admin port.
struct Visit {
  Guard guard = Guard::kNone;
  bool tls = false;
  bool shows_certificate = false;
  // The handler is told what it would be of a client on another machine.
  bool remote = false;
  // What the client sends. The server has its turn after each part. They must not be empty, and
  // must together fit in a socket's buffer.
  std::vector<std::string> parts;
};

struct Exchange {
  std::optional<server::HttpRequest> request;  // As the handler got it, if it did.
  std::string reply;
};

// Serves `pages` on a new loopback port, and makes the visit, all on the calling thread. Aborts if
// the server keeps the connection once the client has gone.
Exchange MakeVisit(const Visit& visit, const server::AdminPages& pages);

}  // namespace stepwell::fuzz
