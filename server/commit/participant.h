#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/commit/held_records.h"
#include "server/commit/inbox.h"
#include "server/commit/parking.h"
#include "server/partition/fold_rows.h"
#include "server/replica/record_tables.h"
#include "server/replica/replica.h"
#include "server/replica/turnstile.h"

namespace stepwell::server {

// A follower's side of two-phase commit for one model: it does with its replica what the lead
// requests. It loads nothing until a request gives it the model's commit point. Thread-safe; calls
// may block.
class Participant {
 public:
  Participant(Context& context, const peer::CommitPoint& point);

  const std::string& name() const { return name_; }

  // These describe the replica as of the latest request, and do not block.
  uint64_t generation() const;
  // Whether the replica has changes that the lead's snapshot lacks.
  bool unsaved() const;
  // Whether it has been asked to prepare a change that has not been applied.
  bool undecided() const;
  void ExpectChange(uint64_t ticket);
  PartOverview Survey() const;

  // Carries out any request but a sweep. peer.proto has their contracts.
  absl::StatusOr<peer::Response> Handle(const peer::Request& request);

  // An empty push for the caller to fill, or null if the replica is not in the session's
  // generation.
  std::unique_ptr<StagedValues> BeginPush(const v1::Session& session);
  void Stage(const v1::Session& session, uint64_t sequence, std::unique_ptr<StagedValues> values);

  // Unavailable if the replica no longer has that step, or does not have it yet.
  absl::StatusOr<PinnedTensors> Fetch(const peer::Claim& claim);

  // A push with `answer_ahead`, whose update is sent without waiting for the lead's claim.
  struct Ahead {
    uint64_t sequence = 0;
    peer::Claim claim;  // What the worker holds.
    uint64_t pins = 0;  // The value of pins() before the push was staged.
  };
  // How many times the lead has had it pin a step.
  uint64_t pins() const;
  // Waits for the push's step to be applied, and returns this shard's part, with the claim that it
  // answers. If the lead pins a step meanwhile, that may be its answer to the push, so this returns
  // an empty update and the client fetches the lead's claim. `check_open` is called now and then,
  // and ends the wait if it fails.
  absl::StatusOr<Reading> AnswerAhead(const v1::Session& session, Ahead ahead,
                                      absl::FunctionRef<absl::Status()> check_open);
  // For a lookup that is `direct`.
  absl::StatusOr<Reading> LookUp(const v1::LookupRequest& request, const RowQuery& query);

  // See Replica::GiveUpCaches.
  bool GiveUpCaches();
  // Logs the latest decision now, if no later change has.
  absl::Status LogDecision();
  // Frees its memory and disk, and refuses every later request.
  absl::Status Remove();

 private:
  // HandleInSequence takes the turn, for the requests that must run in the order of their tickets.
  // The functions from CatchUp to Act run within it.
  absl::Status HandleInSequence(const peer::Request& request, peer::Response& response);
  absl::Status CatchUp(const peer::CommitPoint& point);
  absl::Status Recover(const peer::CommitPoint& point);
  // The replica that this server kept up as a standby, if it is at `point`. Otherwise null.
  absl::StatusOr<std::unique_ptr<Replica>> TakeWarm(const peer::CommitPoint& point);
  MemoryBudget::Reservation Unload();
  absl::Status Receive(const peer::Request::Chunks& chunks);
  absl::Status Prepare(const peer::Request& request, peer::Response& vote);
  absl::StatusOr<FoldedRows> FoldPushes(const peer::Request::PrepareStep& step,
                                        stored::Stepped& stepped, peer::Response& vote);
  absl::Status Act(const peer::Request& request, peer::Response& response);

  absl::Status LookUp(const peer::Request::LookUp& look_up, peer::Response& response);
  absl::Status Save(const peer::Request::Save& save);
  absl::Status Prune(const peer::Request& request);
  template <typename Pinned>
  void Park(Parking<Pinned>& parking, uint64_t ticket, Pinned pinned);
  void ExpireParked(absl::Time cutoff);
  std::shared_ptr<Replica> replica() const ABSL_LOCKS_EXCLUDED(mu_);

  Context& context_;
  const std::string name_;
  const std::shared_ptr<storage::ModelFolder> folder_;

  // The holder of the turn is the replica's only writer, and the only user of this group of
  // members.
  Turnstile turnstile_;
  bool removed_ = false;
  uint64_t last_request_ = 0;
  bool decision_logged_ = true;
  std::vector<BufferRef> chunks_;  // Of the change that is arriving.
  uint32_t chunk_requests_ = 0;    // How many requests have brought them.
  // The last commit point that proved out of reach, and why. Trying again would read all the model.
  std::string unreachable_;
  absl::Status why_unreachable_;

  mutable absl::Mutex mu_;
  std::shared_ptr<Replica> replica_ ABSL_GUARDED_BY(mu_);  // Null until a request needs it.
  uint64_t generation_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t timeline_ ABSL_GUARDED_BY(mu_) = 0;
  // The tickets of the latest change that was applied, of the latest that was requested, and of the
  // capture that became the lead's snapshot.
  uint64_t applied_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t expected_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t snapshot_ ABSL_GUARDED_BY(mu_) = 0;
  Inbox inbox_ ABSL_GUARDED_BY(mu_);
  // For AnswerAhead: the sequence of each session's push in the latest prepared step, and that
  // step's ticket.
  absl::flat_hash_map<uint64_t, uint64_t> stepped_ ABSL_GUARDED_BY(mu_);
  uint64_t stepped_ticket_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t pins_ ABSL_GUARDED_BY(mu_) = 0;
  absl::CondVar caught_up_;
  PartOverview overview_ ABSL_GUARDED_BY(mu_);
  DiskBudget::Reservation snapshot_room_ ABSL_GUARDED_BY(mu_);  // From a save to its prune.

  RecordTables record_tables_{context_, *folder_};
  HeldRecords held_records_{context_, *folder_};
  Parking<PinnedTensors> readings_;
  Parking<Image> images_;
  Alarm expiry_;
};

}  // namespace stepwell::server
