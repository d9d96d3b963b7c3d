#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "server/rounds/coordinator.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// Which of a model's workers are alive. Each keeps a heartbeat open, and sends the next as soon as
// that is answered. So a worker that has died shows at once, by its broken call, and one that has
// frozen by its silence when it is answered. An idle worker costs next to nothing.
//
// It has a lock of its own, so that a long step cannot cost a worker its lease. Thread-safe.
class Presence {
 public:
  // How long a live worker may take to send its next heartbeat, or its first after a restart.
  static constexpr absl::Duration kPatience = absl::Seconds(3);

  using Sessions = absl::flat_hash_set<uint64_t>;

  // `clock` is what leases are measured by, and must outlive it.
  explicit Presence(const std::function<absl::Time()>& clock) : clock_(clock) {}

  // Takes the sessions that are at work from `roster`, and ends the heartbeats of any others.
  void Follow(uint64_t generation, const Roster& roster);

  // Notes a call, which renews the session's lease. False if the session is not at work.
  bool Hear(const v1::Session& session);
  // The sessions that have been heard since the last call.
  Heard TakeHeard();

  // Blocks until the worker's next heartbeat is wanted. False if its session has ended.
  // `check_open` fails once the call has, and that failure is returned.
  absl::StatusOr<bool> Hold(const v1::Session& session,
                            absl::FunctionRef<absl::Status()> check_open);
  // Answers every heartbeat that is being held.
  void AnswerAll();

  // The sessions that belong to other processes than `process`: all, or only that of `worker`.
  Sessions OfOtherProcesses(uint64_t process, const std::string& worker = "") const;
  // The name of one of those workers that is alive, if any is. Blocks for up to a few seconds.
  std::optional<std::string> FindAlive(const Sessions& sessions);

 private:
  // Guarded by `mu_`. A heartbeat that is being held keeps it alive.
  struct Worker {
    void Ask() {
      ++asked;
      wake.SignalAll();
    }

    std::string name;
    uint64_t process = 0;
    std::optional<absl::Time> heard;
    int held = 0;        // Its heartbeats that are being held.
    uint64_t beats = 0;  // Its heartbeats that have arrived.
    uint64_t asked = 0;  // Raised to have the held heartbeats answered.
    absl::Time due;      // If no heartbeat is held, it counts as dead from this time.
    absl::CondVar wake;
  };

  std::shared_ptr<Worker> Find(const v1::Session& session) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::function<absl::Time()>& clock_;
  mutable absl::Mutex mu_;
  absl::CondVar changed_;  // For FindAlive.
  uint64_t generation_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t last_session_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Duration period_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, std::shared_ptr<Worker>> workers_ ABSL_GUARDED_BY(mu_);  // By session.
};

}  // namespace stepwell::server
