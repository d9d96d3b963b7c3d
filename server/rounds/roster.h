#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/rounds/mode.h"
#include "server/rounds/worker_order.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// Who takes part in a model's job: each worker's standing, session and last committed push. This is
// all of a coordinator that is stored, and it changes only by Apply, with an entry that has been
// committed. Not thread-safe.
class Roster {
 public:
  struct Seat {
    stored::Seat stored;
    std::shared_ptr<const v1::Outcome> outcome;  // Of its last committed push, if any.

    // Whether it is in this run, and has not finished.
    bool working() const {
      return stored.standing() == stored::Seat::STANDING_ACTIVE ||
             stored.standing() == stored::Seat::STANDING_RETURNING;
    }
  };
  using Seats = std::map<std::string, Seat, WorkerOrder>;

  explicit Roster(const stored::Rounds& saved);
  stored::Rounds Save() const;

  uint64_t step() const { return last_outcome_ ? last_outcome_->step() : 0; }
  const v1::Outcome* last_outcome() const { return last_outcome_.get(); }
  // That outcome without its contributors, if they are the same as at step `known`. Otherwise null.
  const v1::Outcome* BriefOutcome(uint64_t known) const {
    return same_since_ != 0 && known >= same_since_ ? &brief_outcome_ : nullptr;
  }
  const v1::Mode& mode() const { return mode_; }
  uint64_t last_session() const { return last_session_; }
  const Seats& seats() const { return seats_; }

  // The workers that have joined this run, and how many of them are working.
  std::vector<std::string> Joined() const;
  size_t joined() const { return joined_; }
  size_t working() const { return working_; }

  // These are for Sync alone.
  size_t expected() const { return mode_.sync().workers(); }
  bool full() const { return !HasLeases(mode_) && joined_ == expected(); }
  bool finished() const { return full() && working_ == 0; }

  // Whether this run has no place for `worker` under `mode`, so that to seat it starts another.
  bool NeedsNewRun(const std::string& worker, const v1::Mode& mode) const;

  // The seat of a current session. Fenced if there is a newer one, and StateLost if it was never
  // given out.
  absl::StatusOr<const Seat*> Find(const std::string& worker, uint64_t session) const;

  // Whether a worker that has a seat comes before all others who took part in the latest step.
  bool WasFirstInStep(const std::string& worker) const;

  void Apply(const stored::Opened& opened);
  void Apply(const stored::Finished& finished);
  void Apply(const stored::Stepped& stepped);
  void Apply(const stored::Published& published);

  // For a new generation: standings and cursors stay, and every session ends.
  void EndSessions();

 private:
  size_t Count(stored::Seat::Standing standing) const;
  void Restand(stored::Seat::Standing from, stored::Seat::Standing to);
  void Recount();

  void SetLastOutcome(const v1::Outcome& outcome);

  v1::Mode mode_;
  uint64_t last_session_;
  std::shared_ptr<const v1::Outcome> last_outcome_;
  v1::Outcome brief_outcome_;
  uint64_t same_since_ = 0;  // The step since which the contributors have not changed.
  Seats seats_;
  size_t joined_ = 0;
  size_t working_ = 0;
};

}  // namespace stepwell::server
