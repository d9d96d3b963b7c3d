#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace stepwell::server {

// Makes HTTP and HTTPS requests through libcurl, and reuses their connections. It follows no
// redirects, and uses no proxy for loopback. Thread-safe; calls block.
class HttpClient {
 public:
  struct Request {
    std::string method = "GET";
    std::string url;
    std::vector<std::string> headers;  // "Name: value".
    std::string_view body;
    // Unless this is set, libcurl sends a request again if a reused connection closes with no
    // response.
    bool at_most_once = false;

    // PEM files, each empty if it is not used. Without `ca`, the system's are trusted.
    std::filesystem::path ca;
    std::filesystem::path cert;
    std::filesystem::path key;
    // If set, libcurl signs the request: these are its CURLOPT_AWS_SIGV4, user name and password.
    std::string signing;
    std::string access_key;
    std::string secret_key;

    absl::Duration timeout = absl::InfiniteDuration();  // For the whole request.
    absl::Duration stall =
        absl::Seconds(30);  // The longest that it may move under a byte a second.
    size_t most_response_bytes = size_t{64} << 20;
    std::function<bool()> cancelled;  // If set, it is polled at least once a second.
  };

  struct Response {
    int code = 0;
    std::map<std::string, std::string> headers;  // By their names in lower case.
    std::string body;
  };

  HttpClient();
  ~HttpClient();

  // Returns any complete response, whatever its code. Otherwise it fails with libcurl's reason:
  // InvalidArgument if the URL or a file cannot be used, PermissionDenied if the server's
  // certificate is not trusted, Cancelled, or else Unavailable.
  absl::StatusOr<Response> Send(const Request& request);

 private:
  class Pool;
  const std::unique_ptr<Pool> pool_;
};

}  // namespace stepwell::server
