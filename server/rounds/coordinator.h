#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/rounds/roster.h"
#include "server/rounds/worker_order.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// When some sessions were last heard from.
using Heard = absl::flat_hash_map<uint64_t, absl::Time>;

// Decides which pushes make a step. It is a state machine: it does no I/O, sees no tensors and
// reads no clock. It proposes each lasting change as a log entry, and applies the entry once its
// owner has committed it. The open round is not stored, because after a crash the workers send
// their pushes again. Not thread-safe.
class Coordinator {
 public:
  enum class PushState { kUnknown, kInRound, kCommitted };

  // A push that waits for its round to close.
  struct Pending {
    v1::Push push;
    uint64_t staleness = 0;
    double scale = 1;  // The factor for its gradients.
    absl::Time arrived;

    double weight() const { return push.has_weight() ? push.weight() : 1; }
  };
  using Round = std::map<std::string, Pending, WorkerOrder>;

  explicit Coordinator(const stored::Rounds& saved) : roster_(saved) {}

  const Roster& roster() const { return roster_; }
  const Round& round() const { return round_; }

  // Pushes and steps.

  // What has become of a session's push. Fails if no such push can be accepted.
  absl::StatusOr<PushState> Lookup(const v1::Session& session, uint64_t sequence) const;

  // The outcome of a worker's last committed push, as that worker sees it.
  v1::Outcome OutcomeFor(const std::string& worker, uint64_t known_contributors = 0) const;

  // The outcome of an unknown push, if it is too stale to be admitted.
  std::optional<v1::Outcome> TurnAway(const v1::Session& session, const v1::Push& push,
                                      bool sets_a_parameter = false);
  // How many of the latest pushes of the worker's session were turned away, one after another.
  uint64_t TurnedAwayInARow(const std::string& worker) const;

  // Puts an unknown push in the round. Unless it is a skip, it has its hyperparameters filled in.
  // In Sync, InvalidArgument if they are not those of the others.
  absl::Status Admit(const std::string& worker, v1::Push push);

  // The step that the round makes, if it can close, without the fields that depend on tensors.
  std::optional<stored::Stepped> PlanStep() const;

  // The same for a push that comes between steps, and so joins no round.
  stored::Stepped PlanBetweenSteps(const std::string& worker, const v1::Push& push) const;

  // Forgets the round's pushes, when its step could not be committed.
  void AbortRound() { round_.clear(); }

  // These apply entries that have been committed.
  void Apply(const stored::LogEntry& entry);
  void Apply(const stored::Opened& opened);
  void Apply(const stored::Finished& finished);
  void Apply(const stored::Stepped& stepped);
  void EndSessions();

  // Who counts, and who waits for whom.

  // Moves the clock on, and renews the leases of the sessions that have been `heard` meanwhile.
  void AdvanceTo(absl::Time now, const Heard& heard);
  // How long until grace or a lease runs out, if nobody is heard meanwhile. May be infinite.
  absl::Duration TimeToNextChange() const;

  // The entry that would seat `worker` under `mode`, which has its defaults, or why it gets no
  // seat.
  absl::StatusOr<stored::Opened> PlanOpen(const std::string& worker, const v1::Mode& mode,
                                          size_t most_seats) const;

  // Whether the worker is at work in this generation and, if it needs a lease, has one.
  bool IsLive(const Roster::Seat& seat) const;
  // Whether the run is over, though a worker that has lapsed may yet come back to it.
  bool finished() const;

  // Whether the worker is too far ahead to be answered, or to push again.
  bool IsHeldBack(const std::string& worker) const;
  // How long until grace closes the round. Infinite if it is not running.
  absl::Duration GraceLeft() const;

  // For Waiting messages: what the round waits for, and whom a worker that is held back waits for.
  std::string DescribeAwaited() const;
  std::string DescribeLaggards() const;

 private:
  // How far the workers of an Async run have come, counted in pushes.
  struct Field {
    uint64_t floor = 0;    // A worker that lapses and comes back counts as at least this far.
    uint64_t slowest = 0;  // The slowest live worker's count.
    uint64_t limit = UINT64_MAX;

    uint64_t ClockOf(const Roster::Seat& seat) const {
      return std::max(floor, seat.stored.clock());
    }
    bool HoldsBack(const Roster::Seat& seat) const { return ClockOf(seat) > limit; }
  };

  // How many workers may push to the open round or have done so, and how many it needs.
  struct Turnout {
    size_t able = 0;
    size_t quorum = 0;
  };

  struct TurnedAway {
    // Of the latest such push. A late duplicate of it must not count, even if the bound has been
    // raised.
    uint64_t sequence = 0;
    uint64_t in_a_row = 0;
  };

  // Not positive once it has run out. Infinite in Sync.
  absl::Duration LeaseLeft(const Roster::Seat& seat) const;
  bool HoldsLease(const Roster::Seat& seat) const { return LeaseLeft(seat) > absl::ZeroDuration(); }
  uint64_t StalenessOf(const v1::Push& push) const;
  Field SurveyField() const;
  Turnout CountTurnout() const;
  bool CanClose() const;

  Roster roster_;
  Round round_;
  std::map<std::string, TurnedAway> turned_away_;  // By worker.

  // Leases are not stored, so after a restart every session has a whole one, from `start_`.
  Heard heard_;
  absl::Time start_ = absl::InfiniteFuture();
  absl::Time now_ = absl::InfinitePast();
};

}  // namespace stepwell::server
