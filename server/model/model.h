#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "server/model/driver.h"
#include "server/model/model_store.h"
#include "server/model/overview.h"
#include "server/model/presence.h"
#include "server/model/reading.h"
#include "server/model/waiter.h"

namespace stepwell::server {

// Reads frames from a client into `values`, until the client has no more.
using ReceiveValues = absl::FunctionRef<absl::Status(StagedValues& values)>;

// One model, for many threads: a monitor around its Driver. The thread whose push completes a round
// takes the step itself, so a small step changes threads nowhere. Values are received and sent, and
// records written, outside the lock.
//
// Every call but Status and Survey may block. All fail with NotFound once the model is
// deleted.
class Model {
 public:
  // `state` is the model's snapshot, or has been replayed from it.
  Model(Cluster& cluster, std::unique_ptr<ModelState> state);

  const std::string& name() const { return name_; }
  uint64_t id() const { return id_; }
  uint64_t import_request_id() const { return import_request_id_; }
  bool deleted() const { return deleted_; }
  Presence& presence() { return presence_; }

  // Training, in model.cc.

  absl::StatusOr<v1::OpenResponse::Opened> Open(const v1::OpenRequest& request,
                                                const TensorList& declared);

  // An empty push, for the caller to fill.
  absl::StatusOr<std::unique_ptr<StagedValues>> BeginPush(const v1::Session& session) {
    return Begin(session, StagedValues::Purpose::kPush);
  }

  // Hands in a push, waits for its round, and returns the answer to it. If the wait is given up,
  // the push stays in the round.
  absl::StatusOr<Reading> Push(const v1::Session& session, v1::Push push,
                               std::unique_ptr<StagedValues> values, Waiter& waiter);

  absl::StatusOr<Reading> Pull(const v1::PullRequest& request, Waiter& waiter);
  absl::Status Upload(const v1::Session& session, const TensorListRef& upload,
                      ReceiveValues receive);
  // Stores the contents of the attachments in `request`, for a push that is to come.
  absl::Status UploadContents(const v1::UploadRequest& request, ReceiveValues receive);
  absl::Status Close(const v1::Session& session);
  absl::StatusOr<Reading> LookUp(const v1::LookupRequest& request, const RowQuery& query);
  absl::Status WriteRows(const v1::Session& session, ReceiveValues receive);

  // While a step is under way, this is the status as of the one before.
  v1::ModelStatus Status();
  ModelOverview Survey();

  // Records, in model_records.cc and model_rewind.cc.

  // Replaces the snapshot and empties the journal, if anything has changed.
  absl::Status Snapshot();
  // Lets leases and grace run out, brings back followers that have restarted, and takes a snapshot
  // or an automatic checkpoint if one is due. For one thread at a time.
  void Maintain();

  absl::StatusOr<v1::Checkpoint> CreateCheckpoint(const std::string& name, uint64_t request_id);
  absl::StatusOr<std::vector<v1::Checkpoint>> ListCheckpoints() const;
  // NotFound if it was not `created` at that time, unless that is 0.
  absl::Status DeleteCheckpoint(const std::string& name, int64_t created = 0);
  absl::StatusOr<v1::RestoreResponse> Restore(const std::string& name, uint64_t request_id);
  absl::Status Delete();

  // Leaving memory, in model_unload.cc. The next call that needs the model brings it back.

  // When it was last used, if it is in memory and may leave. Does not block.
  std::optional<absl::Time> IdleSince() const;
  // Frees its memory on every shard if it is still idle, and returns whether it has.
  bool UnloadIfIdle();
  // For a model that has just been recovered, and so has nothing to save. Returns as above.
  bool UnloadUnused();
  // Empties its tables' caches on this server, and returns whether that freed any memory.
  bool GiveUpCaches();

 private:
  // How far the model has come, in the counts of ModelState.
  struct Progress {
    uint64_t changes = 0;
    uint64_t journaled_bytes = 0;
    uint64_t step = 0;
    uint64_t value_bytes = 0;
    uint64_t state_bytes = 0;
    uint64_t row_bytes = 0;
    ModelMemory memory;
  };

  // As in Driver.
  struct Pace {
    absl::Time idle_since;
    absl::Time round_since;
    absl::Status dropped;
  };

  // Comes before a call uses `driver_`, and again whenever it has let go of the lock.
  absl::Status Wake() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // As Wake, for what may be the retry of a call that has counted, and so must not be refused.
  absl::Status WakeForRetry() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Unload() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // For a model that a restore has left out of memory: has the status say where it now stands.
  void PublishUnloaded(const stored::ModelHeader& restored) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void UnloadFollowers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // After sessions have begun or ended.
  void FollowSessions() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<Reading> TakePush(const v1::Session& session, v1::Push push,
                                   std::unique_ptr<StagedValues> values, Waiter& waiter);
  // Outside Sync: brings the rounds up to the present, which may take a step. `caller` is heard.
  void Tick(const v1::Session* caller = nullptr) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<std::unique_ptr<StagedValues>> Begin(const v1::Session& session,
                                                      StagedValues::Purpose purpose);
  // Once a push has been made its blob may be in use, and must not be replaced.
  absl::Status CheckPushIsToCome(const v1::Session& session, uint64_t sequence)
      ABSL_LOCKS_EXCLUDED(mu_);
  // The update that answers `request` now.
  absl::StatusOr<Reading> Read(const v1::PullRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Adds to `header` what `encoding` asks for besides values.
  void Supplement(const v1::Encoding& encoding, const v1::Version& held,
                  const std::set<std::string>& resend, v1::Update::Header& header)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // While the worker is held back, unless `sequence` is that of a push that it has made already.
  absl::Status AwaitLaggards(const v1::Session& session, std::optional<uint64_t> sequence,
                             Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status AwaitCommit(const v1::Session& session, uint64_t sequence, Waiter& waiter)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // After any change: refreshes what Status shows, and wakes whoever waits.
  void Publish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Progress CurrentProgress() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ResetSaved() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  void WarnOnFailure(const absl::Status& status, const char* action) const;
  absl::Status MakeJournalRoom();
  static uint64_t JournalTarget(const Progress& progress);
  bool SnapshotIsDue() const;
  absl::Status CheckpointIfDue();
  // For a model that has diverged: makes a checkpoint of its snapshot, if that is still finite.
  absl::Status KeepFiniteState() ABSL_EXCLUSIVE_LOCKS_REQUIRED(records_mu_);
  void SummarizeCheckpoints();
  absl::StatusOr<Image> CaptureCheckpoint(const std::string& name)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Frees what no record and no live state needs any more. What it fails to free, the next one
  // does.
  void Prune() ABSL_EXCLUSIVE_LOCKS_REQUIRED(records_mu_) ABSL_LOCKS_EXCLUDED(mu_);
  void PruneFollowers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(records_mu_) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status PruneBlobs() ABSL_EXCLUSIVE_LOCKS_REQUIRED(records_mu_) ABSL_LOCKS_EXCLUDED(mu_);

  // Going back, in model_rewind.cc.
  absl::StatusOr<v1::RestoreResponse> RestoreHere(const std::string& name, uint64_t request_id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(records_mu_);
  void SettleFollowers();
  absl::Status Reload(bool roll_back) ABSL_EXCLUSIVE_LOCKS_REQUIRED(records_mu_, mu_);
  absl::StatusOr<stored::Manifest> PlanRestore(const stored::Manifest& checkpoint,
                                               uint64_t generation, uint64_t request_id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(records_mu_, mu_);

  Cluster& cluster_;
  Context& context_;
  const std::string name_;
  const uint64_t id_;
  const uint64_t import_request_id_;
  const ModelStore store_;
  std::atomic<bool> deleted_ = false;
  std::atomic<bool> leased_ = false;  // Whether its mode has leases, as last published.
  Presence presence_;
  std::atomic<int64_t> used_at_ = absl::GetCurrentTimeNanos();

  // Held while a record is written or removed.
  absl::Mutex records_mu_ ABSL_ACQUIRED_BEFORE(mu_);

  absl::Mutex mu_ ABSL_ACQUIRED_BEFORE(status_mu_);
  absl::CondVar changed_;
  std::unique_ptr<Driver> driver_ ABSL_GUARDED_BY(mu_);  // Null if it is gone or unloaded.
  absl::Status gone_ ABSL_GUARDED_BY(mu_);
  // Set while it is unloaded here, and a follower may not have heard.
  std::optional<peer::Anchor> to_unload_ ABSL_GUARDED_BY(mu_);

  // Never held for long.
  mutable absl::Mutex status_mu_;
  v1::ModelStatus status_ ABSL_GUARDED_BY(status_mu_);
  Progress progress_ ABSL_GUARDED_BY(status_mu_);
  Progress saved_ ABSL_GUARDED_BY(status_mu_);  // At the snapshot.
  absl::Time saved_at_ ABSL_GUARDED_BY(status_mu_);
  Pace pace_ ABSL_GUARDED_BY(status_mu_);
  CheckpointSummary checkpoints_ ABSL_GUARDED_BY(status_mu_);

  // For Maintain alone.
  std::optional<uint64_t> summarized_edits_;
  absl::Time next_checkpoint_ = absl::InfinitePast();
  absl::Time retry_at_ = absl::InfinitePast();
};

}  // namespace stepwell::server
