#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace stepwell::server {

// A store outside Stepwell that holds one small text for each shard, and changes it only by
// compare-and-swap. Thread-safe. Calls block, for no longer than the patience that it was given.
//
// Errors name the arbiter, and are typed by their code:
//   Aborted      a swap met another version, and has changed nothing
//   Unavailable  there was no answer, so a swap may have happened, or may yet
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

  // Includes every swap that ended before the call.
  virtual absl::StatusOr<Record> Read(uint32_t shard) = 0;

  // Puts `text`, which is UTF-8, in place of the record that has `version`, or of none if that is
  // empty. `holder` is the primary's address, for people who look at the record.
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
  // Whether credentials may go in clear to another machine.
  bool insecure = false;
  absl::Duration patience = absl::Seconds(1);
};

// Checks the options, and connects to nothing yet. InvalidArgument says what is wrong.
absl::StatusOr<std::unique_ptr<Arbiter>> NewArbiter(const ArbiterOptions& options);

}  // namespace stepwell::server
