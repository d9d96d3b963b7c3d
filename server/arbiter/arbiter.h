#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace stepwell::server {

// A store outside Stepwell that holds one small text for each shard, and changes it only by
// compare-and-swap. Thread-safe. Calls block, for no longer than ArbiterOptions::patience.
//
// Errors name the arbiter, and are typed by their code:
//   Aborted      a swap met another version, and has changed nothing
//   Unavailable  there was no answer, so a swap may have taken effect, or may still do so
//   any other    the address or the credentials are wrong, and nothing has changed
class Arbiter {
 public:
  struct Record {
    std::string text;
    std::string version;  // Opaque, and new after each change. Empty if there is no record.
  };

  virtual ~Arbiter() = default;

  // Where a shard's record is, for messages. Does not block.
  virtual std::string Describe(uint32_t shard) const = 0;

  // The result reflects every swap that ended before this call began.
  virtual absl::StatusOr<Record> Read(uint32_t shard) = 0;

  // Replaces the record with `text`, which is UTF-8, if the record still has `version`. An empty
  // `version` creates the record. `holder` is the primary's address, shown to people who inspect
  // it.
  virtual absl::Status Swap(uint32_t shard, const std::string& version, const std::string& text,
                            const std::string& holder) = 0;
};

struct ArbiterOptions {
  // etcd://HOST:PORT[,HOST:PORT]/KEY or k8s://NAMESPACE/NAME. Empty for none.
  std::string url;
  // Files, each empty if it is not used. They are read again when they change.
  std::filesystem::path ca;
  std::filesystem::path cert;
  std::filesystem::path key;
  // For etcd, a line USER:PASSWORD. For Kubernetes, a bearer token.
  std::filesystem::path credentials;
  // Whether credentials may be sent to another machine without TLS.
  bool insecure = false;
  absl::Duration patience = absl::Seconds(1);
};

// Checks the options, and connects to nothing yet. InvalidArgument says what is wrong.
absl::StatusOr<std::unique_ptr<Arbiter>> NewArbiter(const ArbiterOptions& options);

}  // namespace stepwell::server
