#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/rounds/roster.h"
#include "server/rounds/worker_order.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// Decides which pushes make a step. It is a state machine: it does no I/O and sees no tensors. What
// must last it only proposes, as a journal entry, and takes in once its owner has committed that.
// The open round is not stored, because after a crash the workers send their pushes again.
// Not thread-safe.
class Coordinator {
 public:
  enum class PushState { kUnknown, kInRound, kCommitted };
  using Round = std::map<std::string, v1::Push, WorkerOrder>;

  explicit Coordinator(const stored::Rounds& saved) : roster_(saved) {}

  const Roster& roster() const { return roster_; }
  const Round& round() const { return round_; }

  // What has become of a session's push. Fails if no such push can be accepted.
  absl::StatusOr<PushState> Lookup(const v1::Session& session, uint64_t sequence) const;

  // The outcome of a worker's last committed push, as that worker sees it.
  v1::Outcome OutcomeFor(const std::string& worker) const;

  // Puts an unknown push in the round. Unless it is a skip, it has its hyperparameters filled in.
  // InvalidArgument if they are not those of the others.
  absl::Status Admit(const std::string& worker, v1::Push push);

  // The step that the round makes, if it can close, short of what depends on tensors.
  std::optional<stored::Stepped> PlanStep() const;

  // Forgets the round's pushes, when its step could not be committed.
  void AbortRound() { round_.clear(); }

  // For a Waiting message.
  std::string DescribeAwaited() const;

  void Apply(const stored::Opened& opened);
  void Apply(const stored::Finished& finished);
  void Apply(const stored::Stepped& stepped);
  void EndSessions();

 private:
  Roster roster_;
  Round round_;
};

// A push's share of the mean.
inline double WeightOf(const v1::Push& push) { return push.has_weight() ? push.weight() : 1; }

}  // namespace stepwell::server
