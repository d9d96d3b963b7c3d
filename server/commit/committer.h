#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/commit/remote_replicas.h"
#include "server/partition/fold.h"
#include "server/partition/staged_values.h"
#include "server/replica/replica.h"

namespace stepwell::server {

using Groups = google::protobuf::RepeatedPtrField<v1::Group>;

// Two-phase commit of one model's changes, over the lead's own replica and its followers'.
//
// Every participant prepares a change and logs it, all at once. When all have voted for it, the
// lead logs a decision, which commits it, and every participant applies it. A change that is not
// decided is dropped by the next request. No follower can vote on a change without having logged
// the decision on the one before, so the latest decision is all that the lead has to keep.
//
// With one participant there is no vote to wait for, and one frame and one sync serve both phases.
//
// Calls block. A call that fails has changed nothing, unless it leaves the volume unhealthy. A
// committer is the only writer of its replica, and is not thread-safe.
class Committer {
 public:
  // A push that is part of a step.
  struct Member {
    std::string worker;
    uint64_t session = 0;
    uint64_t sequence = 0;
    Contribution contribution;
  };

  // A round that has closed.
  struct Step {
    stored::Stepped stepped;  // Without the fields that depend on tensors.
    std::vector<Member> members;
    v1::Update::Touched* touched = nullptr;  // If set, it gets the ids of the step's rows.
    bool unanimous = false;  // Whether members that set a parameter must set it alike.
    // Applies only to a lone server. Unless it is kAtOnce, the caller must await the receipt in the
    // replica's summary.
    Replica::Syncing syncing = Replica::Syncing::kAtOnce;
  };

  // `snapshot` is the number of the followers' record in the snapshot that `replica` was loaded
  // from. `recorded` is the replica's ticket in that snapshot.
  Committer(Cluster& cluster, std::unique_ptr<Replica> replica, uint64_t snapshot = 0,
            uint64_t recorded = 0);

  // Any thread may read from the replica.
  Replica& replica() const { return *replica_; }
  const RemoteReplicas& followers() const { return followers_; }
  peer::CommitPoint point() const;
  // Whether a step has left a value that is not finite, on any shard.
  bool diverged() const;

  // Commits an entry that changes no tensor.
  absl::Status Commit(const stored::LogEntry& entry);
  // Folds and commits a step, and returns its entry. `accept` is given the gradient's norm once the
  // members' values are no longer needed, and may yet refuse it. `report` gets the stages' times.
  absl::StatusOr<stored::LogEntry> CommitStep(Step step,
                                              absl::FunctionRef<absl::Status(double norm)> accept,
                                              StepReport& report);
  // Places the `selected` tensors of an upload on the shards, and reserves this one's memory.
  // `groups` are those of its new tables.
  absl::StatusOr<TensorListRef> ReserveUpload(const TensorList& upload,
                                              std::span<const uint32_t> selected,
                                              const Groups& groups = {});
  absl::Status CommitUpload(StagedValues& values, std::span<const uint32_t> selected,
                            const Groups& groups = {});
  // Commits a published model's next `version`, using up the values of its `parts`, and returns its
  // entry. `requests` are the ids to remember with it.
  absl::StatusOr<stored::LogEntry> CommitVersion(uint64_t version,
                                                 std::span<StagedValues* const> parts,
                                                 std::span<const uint64_t> requests);
  absl::Status CommitAmendments(const stored::Uploaded& amendments);
  // Writes `rows` to their tables. Rows that are not `logged` are applied a part at a time, and
  // only a snapshot commits them. A failure may then leave some applied.
  absl::Status CommitRows(StagedRows& rows, bool logged);
  absl::Status CommitTableChanges(const TableChanges& changes);

  // Both read the same step on every shard. Set `await_reader` if the next step cannot happen until
  // this reader pushes again, which saves the followers a pin.
  absl::StatusOr<Reading> Read(const Replica::Query& query, bool await_reader = false);
  absl::StatusOr<Reading> LookUp(const v1::LookupRequest& request, const RowQuery& query);

  // Pins the current step on every shard, for a snapshot. The image's manifest names the followers'
  // record. They have yet to write it, unless it is already the commit point's.
  absl::StatusOr<Image> Capture(bool purge = false);
  // Call this once the followers have been asked to save the capture, or never will be. Any thread
  // may call it.
  void EndCapture() { capture_ = 0; }
  // Call this once the latest capture has become the snapshot. `record` is the followers' record in
  // it.
  void NoteSnapshot(uint64_t record);

  // Brings every follower to the commit point.
  absl::Status CatchUp();

 private:
  // Sends `requests` with the chunks that `next` gives, while `prepare_here` prepares the lead's
  // own replica under their ticket. If any participant fails, the change is aborted.
  absl::StatusOr<Cluster::Responses> CollectVotes(
      std::vector<peer::Request> requests, RemoteReplicas::NextChunk next, uint32_t earlier,
      absl::FunctionRef<absl::Status(uint64_t ticket)> prepare_here);
  absl::StatusOr<stored::LogEntry> Decide(const stored::Decision& decision,
                                          StepReport* report = nullptr);
  absl::Status Decide(uint64_t ticket);
  absl::Status CommitWrite(stored::RowsWritten write, std::vector<RowBatch> batches);
  // Adds to `decision` what keeps tables within their bounds, once every shard has prepared.
  absl::Status DecideEvictions(const Cluster::Responses& votes, stored::Decision& decision);
  absl::Status Prepare(stored::LogEntry entry, uint64_t ticket, std::vector<BufferRef> chunks,
                       std::vector<RowBatch> rows = {});

  Cluster& cluster_;
  Context& context_;
  const std::unique_ptr<Replica> replica_;
  RemoteReplicas followers_;
  uint64_t snapshot_;
  std::atomic<uint64_t> capture_ = 0;
  // Whether the followers' logs have anything that their record `snapshot_` does not.
  bool unsaved_;
  uint64_t votes_ = 0;           // How many votes the followers have been asked for.
  uint64_t captured_votes_ = 0;  // The value of `votes_` at the latest capture.
};

}  // namespace stepwell::server
