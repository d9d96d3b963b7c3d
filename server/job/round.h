#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "server/commit/committer.h"
#include "server/job/blob_store.h"
#include "server/job/touched_rows.h"
#include "server/rounds/coordinator.h"

namespace stepwell::server {

// A job's open round: it takes in pushes, keeps their values, and has them committed as a step once
// the coordinator says so. It never waits for a worker, though it blocks on the commit. A call that
// fails has changed nothing. Not thread-safe.
class Round {
 public:
  // What became of a push when it was handed in. If neither is set, it joined the round.
  struct Admission {
    bool retry = false;
    std::optional<v1::Outcome> turned_away;
  };

  // How the job has been going, for its operator.
  struct Pace {
    // When the latest step ended, or a worker opened the model with no round under way.
    absl::Time idle_since = absl::Now();
    // When the open round got its first push. Meaningless if it has none.
    absl::Time round_since = idle_since;
    // Why a round was dropped, if one has been since the latest step.
    absl::Status dropped;
  };

  // All of these must outlive it.
  Round(Context& context, Coordinator& coordinator, Committer& committer, const BlobStore& blobs);

  const Pace& pace() const { return pace_; }
  TouchedRows& touched_rows() { return touched_rows_; }

  // Puts a push of a current session in the round, unless it is a retry or too stale. One that
  // comes between steps is committed at once. `room` is an error if the disk or memory is full, and
  // is returned unless the push is a retry or too stale.
  absl::StatusOr<Admission> Admit(const v1::Session& session, v1::Push push,
                                  std::unique_ptr<StagedValues> values, const absl::Status& room);

  // Takes the step if the round is complete. Returns whether the round has closed, even if its step
  // failed. `last_worker` is the one whose push has just been admitted, if that is what has
  // changed.
  bool CloseIfReady(std::string_view last_worker = {});

  // Whether a push that was admitted has been committed. Fails if it never will be.
  absl::StatusOr<bool> IsCommitted(const v1::Session& session, uint64_t sequence) const;

  // Drops a worker's staged values. Call it when the coordinator has dropped that worker's push,
  // because the worker opened the model again or finished.
  void Withdraw(const std::string& worker);

  // Drops the round, so that the workers send their pushes again. Call it when the model's tables
  // have changed, since the pushes' groups were resolved for the old ones.
  void StartOver();
  // For a change that came with no round, so that the model does not count as idle.
  void NoteActivity() { pace_.idle_since = absl::Now(); }

  // Reserves memory for the workers' cursors and small attachments, with those of `push`.
  absl::Status ReserveForWorkers(const v1::Push& push = {});

 private:
  absl::Status Check(const v1::Session& session, v1::Push& push, const StagedValues& values);
  // InvalidArgument unless the model can take these changes to its attachments and its list.
  absl::Status CheckChanges(
      const Attachments& attachments,
      const google::protobuf::RepeatedPtrField<v1::Amendment>& amendments) const;
  absl::Status TakeStep(stored::Stepped stepped, std::string_view last_worker);
  absl::Status CommitBetweenSteps(const std::string& worker, const v1::Push& push,
                                  StagedValues& values);
  // Commits `step`, whose members made `pushes`, and tells the coordinator.
  absl::StatusOr<stored::LogEntry> Commit(Committer::Step step,
                                          std::span<const v1::Push* const> pushes,
                                          StepReport& report);
  Committer::Member MemberFor(const std::string& worker, const v1::Push& push,
                              const Contribution& contribution) const;
  const stored::ModelHeader& header() const { return committer_.replica().header(); }
  TensorListRef tensors() const { return committer_.replica().summary()->tensors; }

  Context& context_;
  Coordinator& coordinator_;
  Committer& committer_;
  const BlobStore& blobs_;
  std::map<std::string, std::unique_ptr<StagedValues>> staged_;  // By worker.
  MemoryBudget::Reservation workers_memory_;
  TouchedRows touched_rows_;
  absl::Status last_failure_;  // Of the last round that was dropped, however long ago.
  Pace pace_;
  absl::Time pushed_at_ = pace_.idle_since;  // The round's latest push.
  absl::Duration push_gap_;                  // Between that and the one before it in the round.
};

}  // namespace stepwell::server
