#pragma once

#include <string>

namespace stepwell::testing {

struct HttpResponse {
  int status = 0;  // 0 if nothing answered.
  std::string headers;
  std::string body;
};

// Gets `path` from `address`, which is an IPv4 address and a port.
HttpResponse HttpGet(const std::string& address, const std::string& path);

}  // namespace stepwell::testing
