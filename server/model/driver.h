#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "server/model/blob_store.h"
#include "server/model/model_state.h"
#include "server/model/touched_rows.h"
#include "server/shard/fold_rows.h"
#include "server/shard/staged_values.h"

namespace stepwell::server {

// Turns workers' requests into commits: it joins the coordinator's rounds to the shards' tensors.
// It never waits for a worker, though it blocks on computing, on the journal and on followers. A
// call that fails has changed nothing. Not thread-safe.
class Driver {
 public:
  // What became of a push when it was handed in. If neither is set, it joined the round.
  struct Admission {
    bool retry = false;
    std::optional<v1::Outcome> turned_away;
  };

  Driver(Context& context, std::unique_ptr<ModelState> state);

  ModelState& state() { return *state_; }
  const TouchedRows& touched_rows() const { return touched_rows_; }

  // When the latest step ended, or a worker opened the model with no round under way.
  absl::Time idle_since() const { return idle_since_; }
  // When the open round got its first push. Meaningless if it has none.
  absl::Time round_since() const { return round_since_; }
  // Why a round was dropped, if one has been since the latest step.
  absl::Status dropped() const { return dropping_ ? last_abort_ : absl::OkStatus(); }

  // `declared` are the request's tensors.
  absl::StatusOr<v1::OpenResponse::Opened> Open(const v1::OpenRequest& request,
                                                const TensorList& declared);

  // RolledBack, Fenced, StateLost or NotFound, if `session` is not current.
  absl::Status CheckSession(const v1::Session& session) const;
  // StateLost if a client holds more than the model does.
  absl::Status CheckHeld(const v1::Version& held) const;

  // Diverged, if a step has left a value that is not finite.
  absl::Status CheckFinite() const;

  // As in Coordinator. Returns whether that has closed the round.
  bool AdvanceTo(absl::Time now, const absl::flat_hash_set<uint64_t>& heard);

  // Puts a push in the round, unless it is a retry or too stale, and takes the step if the round is
  // now complete. One that comes between steps is committed at once. `room` is the refusal that a
  // push gets if it needs room and there is none.
  absl::StatusOr<Admission> Push(const v1::Session& session, v1::Push push,
                                 std::unique_ptr<StagedValues> values, const absl::Status& room);

  // Whether a push that Push accepted has been committed. Fails if it never will be.
  absl::StatusOr<bool> IsCommitted(const v1::Session& session, uint64_t sequence) const;

  absl::Status Close(const v1::Session& session);

  // Checks an upload, and reserves its memory, before any of it is sent.
  absl::Status BeginUpload(const v1::Session& session, const TensorList& upload);
  absl::Status FinishUpload(const v1::Session& session, StagedValues& values);

  absl::Status WriteRows(const v1::Session& session, StagedRows& rows);

 private:
  // A push that has a say in a step.
  struct Member {
    const std::string* worker;
    const v1::Push* push;
    Contribution contribution;
  };

  // The model's hyperparameters once `request` has opened it.
  v1::Hyperparameters PlanHyperparameters(const v1::OpenRequest& request,
                                          const TensorList& declared) const;
  absl::StatusOr<v1::Hyperparameters> Adopt(const v1::OpenRequest& request,
                                            const TensorList& declared);
  // InvalidArgument unless the model can take these changes to its attachments and its list.
  absl::Status CheckChanges(
      const Attachments& attachments,
      const google::protobuf::RepeatedPtrField<v1::Amendment>& amendments) const;
  absl::Status Amend(stored::JournalEntry entry);
  // The positions in `upload` of what the model does not have yet.
  absl::StatusOr<std::vector<uint32_t>> SelectNew(const TensorList& upload) const;

  // In driver_step.cc.
  // `last_worker` is the one whose push has just been admitted, if that is what has changed.
  // Returns whether the round has closed, for better or worse.
  bool StepIfReady(std::string_view last_worker = {});
  absl::Status Step(stored::Stepped stepped, std::string_view last_worker);
  absl::Status CommitBetweenSteps(const std::string& worker, const v1::Push& push,
                                  StagedValues& values);
  // Folds `members` on every shard, and fills in the rest of `entry`, which has a Stepped. Returns
  // the chunks to commit with it.
  absl::StatusOr<std::vector<BufferRef>> FoldMembers(const std::vector<Member>& members,
                                                     FoldedRows& rows, stored::JournalEntry& entry);
  peer::Order Proposal(const stored::Stepped& stepped, const std::vector<Member>& members) const;
  absl::Status CheckSameTensors(const std::vector<Member>& members,
                                const Cluster::Reports& votes) const;

  Context& context_;
  const std::unique_ptr<ModelState> state_;
  const BlobStore blobs_;
  TouchedRows touched_rows_;
  std::map<std::string, std::unique_ptr<StagedValues>> staged_;  // For the pushes in the round.
  absl::Status last_abort_;  // Why the last round that failed did.
  bool dropping_ = false;

  absl::Time idle_since_ = absl::Now();
  absl::Time round_since_ = idle_since_;
  absl::Time pushed_at_ = idle_since_;  // The round's latest push.
  absl::Duration push_gap_;             // Between that and the one before it in the round.
};

}  // namespace stepwell::server
