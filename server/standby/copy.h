#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/standby/fence.h"
#include "server/standby/primary.h"

namespace stepwell::server {

// One server's role among the copies of its shard. A Copy begins as a standby, may become the
// primary, and ends when that term does. Its owner then opens the volume again and starts a new
// Copy.
//
// There is no election. Any copy that the arbiter's record lists as in sync may swap itself in as
// the primary, and the lease only says when to try. Thread-safe, except that some methods are for
// one thread, the owner.
class Copy final : public Copies {
 public:
  enum class Stage : uint8_t {
    kStandby,  // Also a primary that is waiting for --min-copies.
    kServing,
    kEnded,
  };

  // The references must outlive the copy. Blocks.
  static absl::StatusOr<std::unique_ptr<Copy>> Start(storage::Volume& volume, ModelOptions models,
                                                     Observer& observer, CopyOptions options,
                                                     Arbiter& arbiter, Dial dial);
  ~Copy() override;

  // The context for the catalog or the follower, which must be destroyed before the copy.
  const std::shared_ptr<Context>& context() const { return context_; }

  // Only the owner may call these.

  // Sets the address at which others reach this server. Call it before the first Tick.
  void Advertise(std::string address);
  // Reads the arbiter's record, and joins, takes over or steps down as needed. It fails only for a
  // problem that an operator must fix.
  absl::Status Tick();
  // Waits until the next Tick is due.
  void Rest() ABSL_LOCKS_EXCLUDED(mu_);
  // Ends the term, and asks a standby that is in sync to begin the next.
  void HandOver();

  // Any thread may call these. Only Receive and Confirm block.

  Stage stage() const;
  // Whether this copy is serving, or is in sync and could be promoted.
  bool in_service() const;
  bool has_standby_in_sync() const;
  bool wants_switchover() const { return switchover_; }

  // These two handle the calls Switchover (service.proto) and Ship (standby.proto).
  absl::Status Switchover(uint64_t term);
  absl::StatusOr<peer::Answer> Receive(Fence::NextParcel next) { return fence_.Receive(next); }
  // The error for a call that only a serving primary can answer.
  absl::Status NotPrimary() const;

  absl::Status Confirm() override;
  std::string PrimaryOf(uint32_t shard) const override;
  void Doubt(uint32_t shard) override { groups_.Doubt(shard); }
  v1::ReplicationStatus Status() const override;
  void Describe(v1::GetClusterResponse& cluster) override;

 private:
  Copy(storage::Volume& volume, ModelOptions models, Observer& observer, CopyOptions options,
       Arbiter& arbiter, Dial dial, const stored::CopyLabel& label);

  // Null until this copy has become the primary.
  Primary* primary() const { return promoted_ ? primary_.get() : nullptr; }
  void Wake() ABSL_LOCKS_EXCLUDED(mu_);
  void SetProblem(const std::string& problem) ABSL_LOCKS_EXCLUDED(mu_);

  // The rest are parts of Tick. They report a failure of the arbiter with SetProblem, and leave it
  // to the next Tick to try again.
  absl::Status StandBy(GroupRecords::Reading reading);
  absl::Status CheckBelongs(const peer::Group& group, const stored::CopyLabel& label) const;
  absl::StatusOr<bool> HasData() const;
  bool IsTimeToClaim(const peer::Group& group, const Fence::State& state);
  // Returns whether a standby that is in sync has agreed to take over.
  bool AskForSuccessor(const peer::Group& group);
  // Replaces the record with a new group, whose only copy and primary is this one.
  absl::Status FoundGroup(GroupRecords::Reading reading);
  // Tries to make this copy the primary of the next term.
  absl::Status Claim(GroupRecords::Reading reading);
  // Adds this copy to the record under a new id, which asks the primary to catch it up.
  void Join(GroupRecords::Reading reading);

  const CopyOptions options_;
  const Dial dial_;
  const std::shared_ptr<Context> context_;
  GroupRecords groups_;
  Fence fence_;
  std::unique_ptr<Primary> primary_;    // Set once, by the owner.
  std::atomic<bool> promoted_ = false;  // Whether other threads may read `primary_`.
  std::atomic<bool> switchover_ = false;

  // Only the owner uses these.
  bool has_read_ = false;
  uint64_t seen_term_ = 0;
  absl::Time seen_at_;                  // When that term was first read.
  std::optional<absl::Time> claim_at_;  // When to claim, if the record names this copy as primary.
  stored::CopyLabel offer_;             // The label under which it last asked to be caught up.
  absl::Time offered_at_ = absl::InfinitePast();

  mutable absl::Mutex mu_;
  std::string address_ ABSL_GUARDED_BY(mu_);
  std::string problem_ ABSL_GUARDED_BY(mu_);
  bool woken_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace stepwell::server
