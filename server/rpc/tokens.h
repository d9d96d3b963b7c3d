#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/replica/scheduler.h"

namespace stepwell::server {

// What a call needs. Each of the first three includes those before it; kPeer stands apart.
enum class Access : uint8_t { kRead, kWrite, kAdmin, kPeer };

// What a token allows.
struct Grant {
  bool Covers(const std::string& model) const { return model.starts_with(prefix); }

  Access role = Access::kRead;
  std::string prefix;  // The token covers the models whose names start with this.
};

// The tokens of a file, which it reads again within a second of a change. No token is ever put in
// an error or a log. Thread-safe.
class Tokens {
 public:
  using Digest = std::array<unsigned char, 32>;

  // InvalidArgument, naming the line, unless the file has only lines of `TOKEN ROLE [PREFIX]`.
  static absl::StatusOr<std::unique_ptr<Tokens>> Load(const std::filesystem::path& path);

  // The digest of the token in an Authorization header: "Bearer", or "Basic" with the token as the
  // password.
  static std::optional<Digest> DigestOf(const std::string& authorization);

  // Unauthenticated if there is no such token, and PermissionDenied if its role falls short. The
  // time taken does not depend on how much of a token is right.
  absl::StatusOr<Grant> Authorize(const std::optional<Digest>& token, Access needed);

  // The first token with the role `peer`, which this server shows to the others. Empty if there is
  // none.
  std::string peer_token();

 private:
  struct Entry {
    Digest digest;
    Grant grant;
  };
  struct Contents {
    std::vector<Entry> entries;
    std::string peer_token;
  };

  explicit Tokens(std::filesystem::path path) : path_(std::move(path)) {}

  static absl::StatusOr<Contents> Parse(const std::string& text);
  absl::Status Read() ABSL_LOCKS_EXCLUDED(mu_);
  void Refresh();

  const std::filesystem::path path_;
  absl::Mutex mu_;
  Contents contents_ ABSL_GUARDED_BY(mu_);
  absl::Status last_failure_;   // Only Refresh uses it.
  Scheduler scheduler_{false};  // Reads the file, so that no call waits for a slow disk.
  Alarm refresh_{scheduler_, Scheduler::Lane::kWatch, [this] { Refresh(); }};
};

}  // namespace stepwell::server
