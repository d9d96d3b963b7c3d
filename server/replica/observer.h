#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace stepwell::v1 {
class Hyperparameters;
class Outcome;
}  // namespace stepwell::v1

namespace stepwell::server {

// The report of one step. Its stages add up to the time since the previous step. Its views and
// pointers last only for the call.
struct StepReport {
  absl::Duration compute;  // Until the round's first push had arrived.
  absl::Duration wait;     // From then until its last.
  absl::Duration prepare;
  absl::Duration commit;
  absl::Duration apply;

  // The worker whose push closed the round, if one did, and how long it alone was awaited.
  std::string_view last_worker;
  absl::Duration last_worker_delay;

  std::span<const uint64_t> staleness;  // Of each contributor.
  const v1::Outcome* outcome = nullptr;
  const v1::Hyperparameters* hyperparameters = nullptr;
};

// Hears what the server does. Called on the threads that do it, often in the middle of a commit, so
// an implementation is thread-safe, quick, and never calls back. This base class ignores
// everything.
class Observer {
 public:
  virtual ~Observer() = default;

  // The model has been created, recovered, restored or brought back into memory. `last` is the
  // outcome of the step that it is at, or null.
  virtual void OnLoaded(const std::string& /*model*/, uint64_t /*generation*/,
                        const v1::Outcome* /*last*/) {}
  virtual void OnStep(const std::string& /*model*/, const StepReport& /*report*/) {}
  virtual void OnRoundDropped(const std::string& /*model*/) {}
  virtual void OnPushTurnedAway(const std::string& /*model*/) {}
  virtual void OnSnapshot(const absl::Status& /*result*/, absl::Duration /*elapsed*/) {}
  virtual void OnModelDeleted(const std::string& /*model*/) {}

  virtual void OnPushRefused(absl::StatusCode /*reason*/) {}
  // Bytes of tensor values.
  virtual void OnReceived(uint64_t /*bytes*/) {}
  virtual void OnSent(uint64_t /*bytes*/) {}
};

}  // namespace stepwell::server
