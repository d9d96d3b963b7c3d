#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/catalog/checkpoints.h"
#include "server/catalog/held_model.h"
#include "server/catalog/recovery.h"
#include "server/catalog/snapshotter.h"
#include "server/job/gathering.h"
#include "server/job/job.h"

namespace stepwell::server {

// One entry of the catalog, and the state that it is in:
//
//   unloaded     On disk only. The next call that needs its job loads it.
//   ready        It has a job.
//   quarantined  It is damaged, or does not fit. Its checkpoints can be read, and it can be
//                restored or deleted. One that does not fit is tried again by each call.
//
// Whatever changes its state or its records takes turns. Thread-safe; calls block, unless they say
// otherwise. All fail with NotFound once the model is deleted.
class Model {
 public:
  // Frees some memory that other models hold, and returns whether it has.
  using MakeRoom = std::function<bool(const absl::Status& shortfall, const Model& needy)>;

  // Does no I/O. With `damage`, the model is quarantined from the start.
  Model(Cluster& cluster, std::shared_ptr<storage::ModelFolder> folder, stored::CatalogEntry entry,
        MakeRoom make_room, absl::Status damage = absl::OkStatus());
  ~Model();

  const std::string& name() const { return name_; }
  uint64_t id() const { return folder_->id(); }
  uint64_t import_request_id() const { return import_request_id_; }
  bool deleted() const { return deleted_; }
  Presence& presence() { return presence_; }
  const Checkpoints& checkpoints() const { return checkpoints_; }

  // Commits the creation of a new model, which has all its values.
  absl::Status Create(Recovered fresh);

  // Reads the status of a model that was on disk when the server started, and loads the model if
  // its log goes past its snapshot. It must come before any other call. Later calls do nothing.
  void Inspect();
  // Runs Inspect soon, on another thread.
  void InspectSoon() { inspection_.RingWithin(absl::ZeroDuration()); }

  // Returns the job, and loads the model if need be. Set `repeating` for a call that may be the
  // retry of one that committed. A lack of memory is then Unavailable, so that the client does not
  // conclude that its call was refused.
  absl::StatusOr<std::shared_ptr<Job>> job(bool repeating = false);

  // As Job::Push, once the log has room. If the model diverges, its last finite snapshot is kept.
  absl::StatusOr<Reading> Push(const v1::Session& session, v1::Push push,
                               std::unique_ptr<StagedValues> values, Waiter& waiter);
  // Writes all the rows or none. Other calls wait for a write that is too large for the log.
  // `session` is null for a client that has no seat.
  absl::Status WriteRows(const v1::Session* session, ReceiveValues receive);
  // Receives one part of a version, unless this is a retry, and returns the version's number once
  // that is committed. `tensors` are the request's.
  absl::StatusOr<uint64_t> Publish(const v1::PublishRequest& request, TensorListRef tensors,
                                   ReceiveValues receive, Waiter& waiter);
  // The job, once its log has room for more.
  absl::StatusOr<std::shared_ptr<Job>> JobWithRoom(bool repeating = false);

  // These two do not block, and show little of a model that has not been inspected.
  ModelOverview Survey();
  v1::ModelStatus Status() { return Survey().status; }

  // Replaces the snapshot and empties the log, if anything has changed.
  absl::Status Snapshot();
  absl::StatusOr<v1::Checkpoint> CreateCheckpoint(const std::string& name, uint64_t request_id);
  // Unless `created` is 0, NotFound if the checkpoint was created at another time.
  absl::Status DeleteCheckpoint(const std::string& name, int64_t created = 0);
  absl::StatusOr<v1::RestoreResponse> Restore(const std::string& name, uint64_t request_id);
  absl::StatusOr<v1::PurgeResponse> Purge(bool delete_checkpoints);
  absl::Status Delete();
  // Takes a snapshot if anything has changed, and keeps its files for a backup. Only one backup at
  // a time may hold a model.
  absl::StatusOr<HeldModel> Hold();

  // Brings back followers that have restarted, and takes a snapshot or a checkpoint if one is due.
  // Its own alarm calls this when there is something to do.
  void Maintain();
  void MaintainSoon() { maintenance_.RingWithin(absl::ZeroDuration()); }
  // For a server that is stopping. WakeWaiters wakes the waiting calls. Stop ends all background
  // work and takes a last snapshot, and StopAlarms only ends that work.
  void WakeWaiters();
  absl::Status Stop();
  void StopAlarms();

  // When it was last used, if it is in memory and may leave. Does not block.
  std::optional<absl::Time> IdleSince();
  // Frees its memory on every shard if it is still idle, and returns whether it has.
  bool UnloadIfIdle();
  // How much of the disk a snapshot would free, not counting changes that were aborted.
  uint64_t FreeableBytes() const;
  // Empties its tables' caches on this server, and returns whether that freed any memory.
  bool GiveUpCaches();

 private:
  std::shared_ptr<Job> loaded() const ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status MakeLogRoom(Job& job);

  // The rest run in a turn.
  absl::Status LookAtSnapshot();
  void ShowUnloaded(const stored::Manifest& snapshot);
  absl::StatusOr<std::shared_ptr<Job>> Load(MemoryBudget::Reservation memory);
  absl::StatusOr<std::shared_ptr<Job>> EnsureLoaded();
  absl::StatusOr<std::shared_ptr<Job>> StartJob(Recovered recovered);
  void Quarantine(const absl::Status& problem);
  // Frees a suspended job on this server, and returns its memory reservation.
  MemoryBudget::Reservation EndJob(Job& job);
  absl::Status CheckFits(Job* job, const stored::Manifest& record);
  void CatchUpFollowers(Job& job);
  void UnloadFollowers();
  void SetJob(std::shared_ptr<Job> job);

  Cluster& cluster_;
  Context& context_;
  const std::string name_;
  const uint64_t import_request_id_;
  const std::shared_ptr<storage::ModelFolder> folder_;
  const MakeRoom make_room_;
  Presence presence_;
  Gathering gathering_;
  Checkpoints checkpoints_;
  Snapshotter snapshotter_;
  std::atomic<bool> inspected_ = false;
  std::atomic<bool> deleted_ = false;
  std::atomic<int64_t> used_at_ = 0;  // In nanoseconds of Unix time.

  // Only the holder of the turn uses this group of members.
  Turnstile turnstile_;
  absl::Status damage_;              // Only a restore clears it.
  bool snapshot_is_all_ = false;     // It is unloaded, and its log has nothing more.
  bool checkpoints_unread_ = false;  // The disk failed when they were listed.
  bool followers_loaded_ = false;    // It is unloaded here, and a follower may not have heard.

  mutable absl::Mutex mu_;
  std::shared_ptr<Job> job_ ABSL_GUARDED_BY(mu_);
  v1::ModelStatus unloaded_ ABSL_GUARDED_BY(mu_);  // Its status while it has no job.
  absl::Time idle_since_ ABSL_GUARDED_BY(mu_) = absl::Now();

  Alarm inspection_;
  Alarm maintenance_;
};

}  // namespace stepwell::server
