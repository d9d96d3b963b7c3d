// A small HTTP server for GET and HEAD, with one request to a connection.

#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace boost::asio {
class io_context;
}  // namespace boost::asio

namespace stepwell::server {

struct HttpResponse {
  unsigned code = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
  std::vector<std::pair<std::string, std::string>> headers;
};

struct HttpRequest {
  std::string path;           // Without its query.
  std::string authorization;  // The header of that name.
  bool confidential = false;  // It came over TLS, or from loopback.
  bool certified = false;     // The client showed a certificate from HttpOptions::client_ca.
};

// Must not block.
using HttpHandler = std::function<HttpResponse(const HttpRequest& request)>;

struct HttpOptions {
  // PEM files, read for each connection. With them the port speaks HTTPS as well as plain HTTP,
  // since some health probes speak only the latter.
  std::string cert;
  std::string key;
  // If set, an HTTPS client may show a certificate, which must then be from this CA.
  std::string client_ca;

  // For the request line and headers. A request may have no body.
  uint32_t request_bytes = 16 << 10;
  // For a whole connection, from its accept to its close.
  absl::Duration timeout = absl::Seconds(10);
  // At least 1, and lowered to fit the descriptor budget. A connection beyond the limit closes the
  // oldest one.
  int connections = 256;
};

// Listens on `host` and `port` as Listen does, and returns the port. Serves on `io`, which
// one thread must run, until `io` is destroyed. A failure's message is only the system's reason.
absl::StatusOr<int> ServeHttp(boost::asio::io_context& io, const std::string& host, int port,
                              HttpHandler handler, const HttpOptions& options = {});

}  // namespace stepwell::server
