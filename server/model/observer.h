#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace stepwell::server {

struct StepReport {
  absl::Duration prepare;
  absl::Duration commit;
  absl::Duration apply;
  double grad_norm = 0;
};

// Hears what the server does. Called on the threads that do it, often under a model's lock, so an
// implementation is thread-safe, quick, and never calls back. This base class ignores everything.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual void OnStep(const std::string& /*model*/, const StepReport& /*report*/) {}
  virtual void OnSnapshot(const absl::Status& /*result*/, absl::Duration /*elapsed*/) {}
  virtual void OnModelDeleted(const std::string& /*model*/) {}

  virtual void OnPushRefused(absl::StatusCode /*reason*/) {}
  // Bytes of tensor values.
  virtual void OnReceived(uint64_t /*bytes*/) {}
  virtual void OnSent(uint64_t /*bytes*/) {}
};

}  // namespace stepwell::server
