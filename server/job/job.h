#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/commit/committer.h"
#include "server/job/presence.h"
#include "server/job/round.h"
#include "server/job/versions.h"
#include "server/job/waiter.h"
#include "server/replica/turnstile.h"

namespace stepwell::server {

// Reads frames from a client into `values`, until the client has no more.
using ReceiveValues = absl::FunctionRef<absl::Status(StagedValues& values)>;

// The training of a model that is in memory: its sessions, its round, and the calls that wait.
//
// Calls that change it take turns, which is the order of its log. The thread whose push completes a
// round takes the step itself, so a small step stays on one thread. Values are received and sent
// outside any turn, and no turn is needed for a status, a direct lookup, or a plain read on a lone
// server.
//
// Thread-safe. Calls may block, unless they say otherwise.
class Job {
 public:
  // Called after each change, and when a follower may have to be brought back. It must not block.
  using OnChange =
      std::function<void(const Replica::Summary& now, bool finished, bool followers_behind)>;

  // `presence` must outlive it.
  Job(Context& context, std::shared_ptr<storage::ModelFolder> folder,
      std::unique_ptr<Committer> committer, Coordinator coordinator, Presence& presence,
      OnChange on_change);

  // Reserves memory for the workers' stored cursors and attachments, and starts their leases.
  absl::Status Start();

  // For workers and readers.

  absl::StatusOr<v1::OpenResponse::Opened> Open(const v1::OpenRequest& request,
                                                const TensorList& declared);
  // Empty values for a push, for the caller to fill.
  absl::StatusOr<std::unique_ptr<StagedValues>> BeginPush(const v1::Session& session);
  // Hands in a push, waits for its round, and returns the answer to it. If the wait is given up,
  // the push stays in the round. `room` is as for Round::Admit.
  absl::StatusOr<Reading> Push(const v1::Session& session, v1::Push push,
                               std::unique_ptr<StagedValues> values, const absl::Status& room,
                               Waiter& waiter);
  absl::StatusOr<Reading> Pull(const v1::PullRequest& request, Waiter& waiter);
  absl::StatusOr<Reading> LookUp(const v1::LookupRequest& request, const RowQuery& query);
  absl::Status Upload(const v1::Session& session, const TensorListRef& upload,
                      ReceiveValues receive, const Groups& groups = {});
  // Stores the contents of the attachments in `request`, for a push that is to come.
  absl::Status UploadContents(const v1::UploadRequest& request, ReceiveValues receive);
  // In these three, `session` is null for a client that has no seat.
  absl::StatusOr<std::unique_ptr<StagedValues>> BeginWrite(const v1::Session* session);
  absl::Status WriteRows(const v1::Session* session, StagedRows& rows);
  absl::Status ChangeTables(const v1::Session* session, const TableChanges& changes);
  absl::Status Close(const v1::Session& session);

  // For publishers.

  // As the function of that name in versions.h.
  absl::StatusOr<std::optional<uint64_t>> FindVersion(const v1::PublishRequest& request);
  // Commits a version that has all these parts, and returns its number.
  absl::StatusOr<uint64_t> Publish(std::span<const VersionPart> parts);

  // For its model.

  // While a step is under way, this is as of the one before. Does not block.
  ModelOverview Survey();
  std::shared_ptr<const Replica::Summary> summary() const { return replica_.summary(); }
  // Null once it has ended.
  std::shared_ptr<storage::Log> log() const { return replica_.log(); }
  // Lets leases and grace run out, which may take a step. Its own alarm calls this when they do.
  void Tick();
  // Wakes the waiting calls, so that they check whether they are still open.
  void WakeWaiters();
  // Empties its tables' caches on this server, and returns whether that freed any memory.
  bool GiveUpCaches() { return replica_.GiveUpCaches(); }

  // Runs `work` in a turn of its own, even while the job is suspended.
  absl::Status InTurn(absl::FunctionRef<absl::Status(Committer&, const Coordinator&)> work);
  // Pins the current step on every shard for a snapshot, and adds the roster and the status.
  absl::StatusOr<Image> Capture(bool purge = false);
  // Must follow each Capture, whether or not the record was written. Does not block.
  void EndCapture() { committer_->EndCapture(); }

  // Until Resume, calls fail with `why`, and those that wait do so at once.
  void Suspend(absl::Status why);
  // The same, unless a push or a reader is waiting.
  bool SuspendIfIdle(absl::Status why);
  // The same, if `session` is current or null.
  absl::Status SuspendFor(const v1::Session* session, absl::Status why);
  // Writes rows without logging them. The job must be suspended, and must stay so until a snapshot
  // has the rows, or else be ended.
  absl::Status WriteUnloggedRows(StagedRows& rows);
  // OK unless it is suspended. Does not block.
  absl::Status suspension() const ABSL_LOCKS_EXCLUDED(mu_);
  void Resume() { Suspend(absl::OkStatus()); }
  // Frees the replica of a suspended job, and returns its memory reservation. The job cannot be
  // resumed.
  MemoryBudget::Reservation End();

 private:
  // These run in a turn.

  // Why the job is suspended, or else why the session is not current.
  absl::Status CheckSession(const v1::Session& session) const;
  absl::Status CheckWriter(const v1::Session* session) const;
  absl::Status CheckFinite() const;
  absl::Status Commit(const stored::LogEntry& entry);
  absl::Status CommitRows(StagedRows& rows, bool logged);
  // Outside Sync: brings leases up to the present, and then the round, which may take a step.
  void AdvanceClock();
  void Advance();
  absl::StatusOr<Reading> Answer(const v1::Session& session, const Replica::Query& query,
                                 const v1::Encoding& encoding, uint64_t known_contributors,
                                 const Round::Admission& admission);
  absl::StatusOr<Reading> Read(const v1::PullRequest& request);
  void AddTouchedRows(const v1::Encoding& encoding, const v1::Version& held, Reading& reading);
  stored::ModelHeader CurrentHeader() const;
  // Refreshes what is shown without a turn. If the job has `progressed`, wakes whoever waits.
  void UpdateOverview(bool progressed = true);

  // These run outside one.

  // Has the gradients that are staged in `values` logged as they arrive, if they can be.
  void LogAhead(StagedValues& values);
  // Waits until the model has what `request` asks for, and reads it. The step may not be durable
  // yet.
  absl::StatusOr<Reading> ReadWhenDue(const v1::PullRequest& request, Waiter& waiter);
  absl::StatusOr<Reading> OnceDurable(absl::StatusOr<Reading> reading) const;

  // As CheckSession, and renews its lease. For a worker that is at work it takes no turn.
  absl::Status Hear(const v1::Session& session);
  // Once a push has been made its blob may be in use, and must not be replaced.
  absl::Status CheckPushIsToCome(const v1::Session& session, uint64_t sequence);
  uint64_t progress() const ABSL_LOCKS_EXCLUDED(mu_);
  // Tells the waiter's client when a follower is down, since a call may wait seconds for one, in
  // its own turn or behind another call's.
  Cluster::Listener TellOfFollowers(Waiter& waiter) const;
  // Sleeps until the job's progress is past `seen`. The worker is `held_back`, or awaits the round.
  absl::Status AwaitProgress(uint64_t seen, bool held_back, Waiter& waiter);
  // Updates the overview and the reasons for waiting, and wakes nobody. Does nothing if another
  // call has the turn.
  void Refresh();
  void DropOutdatedOverviews() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Context& context_;
  Presence& presence_;
  const OnChange on_change_;
  const BlobStore blobs_;
  const std::unique_ptr<Committer> committer_;
  Replica& replica_;

  // Only the holder of the turn uses this group of members.
  Turnstile turnstile_;
  Coordinator coordinator_;
  std::optional<Round> round_;  // Empty after End.
  // By worker, the process that last opened it and that one's count of Opens.
  std::map<std::string, std::pair<uint64_t, uint64_t>> opens_;

  mutable absl::Mutex mu_;
  absl::CondVar progressed_;
  uint64_t progress_ ABSL_GUARDED_BY(mu_) = 0;
  int waiters_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status suspension_ ABSL_GUARDED_BY(mu_);
  // Oldest first. Survey shows the latest whose step is durable.
  std::deque<std::pair<Receipt, ModelOverview>> overviews_ ABSL_GUARDED_BY(mu_);
  // Where the next step will be logged, if that step is sure to consist of one push. Otherwise 0.
  uint64_t lone_position_ ABSL_GUARDED_BY(mu_) = 0;
  Round::Pace pace_ ABSL_GUARDED_BY(mu_);
  // The reasons that waiting calls report: what the round waits for, and whom a worker that is held
  // back waits for.
  std::string awaited_ ABSL_GUARDED_BY(mu_) = "the step";
  std::string laggards_ ABSL_GUARDED_BY(mu_);
  bool reasons_are_current_ ABSL_GUARDED_BY(mu_) = false;

  Alarm deadline_;
};

}  // namespace stepwell::server
