#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/arbiter/arbiter.h"
#include "server/http/http_client.h"

namespace stepwell::server {

// Sends requests to the Kubernetes API server that a pod's environment names. Thread-safe.
class KubernetesClient {
 public:
  // The pod's service account gives the CA if the options have none, and the token if they have
  // neither a token nor a certificate. Checks the files, and connects to nothing yet.
  static absl::StatusOr<std::unique_ptr<KubernetesClient>> New(const ArbiterOptions& options);

  // Sends `object`, unless it is null, and returns the object in the response. After Unavailable
  // the request may have been carried out, and after any other error it has not been. NotFound
  // means that Kubernetes says the named object does not exist, and Aborted means a conflict.
  absl::StatusOr<nlohmann::json> Call(const std::string& method, const std::string& path,
                                      const nlohmann::json& object, absl::Time deadline);

 private:
  KubernetesClient() = default;

  absl::StatusOr<std::string> ReadToken() const;

  // These do not change after New.
  std::string address_;
  HttpClient::Request common_;
  std::filesystem::path token_file_;  // Empty for none.

  HttpClient http_;
};

// The string that those keys lead to, or an empty one if there is none.
std::string TextAt(const nlohmann::json& object, std::initializer_list<const char*> keys);

}  // namespace stepwell::server
