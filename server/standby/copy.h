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

// One server's part among the copies of its shard. It begins as a standby, may become the primary,
// and ends with that term; its owner then opens the volume again and starts another.
//
// It holds no election. Whoever the arbiter's record has as in sync may swap itself in as the
// primary, and the lease only says when to try. Thread-safe, but one thread is its owner.
class Copy final : public Copies {
 public:
  enum class Stage : uint8_t {
    kStandby,  // Or a primary that waits for --min-copies.
    kServing,
    kEnded,
  };

  // The references must outlive the copy. Blocks.
  static absl::StatusOr<std::unique_ptr<Copy>> Start(storage::Volume& volume, ModelOptions models,
                                                     Observer& observer, CopyOptions options,
                                                     Arbiter& arbiter, Dial dial);
  ~Copy() override;

  // For the catalog or the follower, which must be destroyed before the copy.
  const std::shared_ptr<Context>& context() const { return context_; }

  // For the owner.

  // Says where the others reach this server. It comes before the first Tick.
  void Advertise(std::string address);
  // Reads the arbiter's record, and does what that calls for. A failure needs an operator.
  absl::Status Tick();
  // Waits until the next Tick is due.
  void Rest() ABSL_LOCKS_EXCLUDED(mu_);
  // Ends the term, and asks a standby that is in sync to begin the next.
  void HandOver();

  // For any thread. Only Receive and Confirm block.

  Stage stage() const;
  // Whether it serves, or could be promoted.
  bool in_service() const;
  bool has_standby_in_sync() const;
  bool wants_switchover() const { return switchover_; }

  // These two carry out the calls of the protocol.
  absl::Status Switchover(uint64_t term);
  absl::StatusOr<peer::Answer> Receive(Fence::NextParcel next) { return fence_.Receive(next); }
  // For any other call that comes before it serves.
  absl::Status NotPrimary() const;

  absl::Status Confirm() override;
  std::string PrimaryOf(uint32_t shard) const override;
  void Doubt(uint32_t shard) override { groups_.Doubt(shard); }
  v1::ReplicationStatus Status() const override;
  void Describe(v1::GetClusterResponse& cluster) override;

 private:
  Copy(storage::Volume& volume, ModelOptions models, Observer& observer, CopyOptions options,
       Arbiter& arbiter, Dial dial, const stored::CopyLabel& label);

  Primary* primary() const { return primary_view_; }
  void Wake() ABSL_LOCKS_EXCLUDED(mu_);
  void SetProblem(const std::string& problem) ABSL_LOCKS_EXCLUDED(mu_);

  // The rest are parts of Tick. A failure at the arbiter is only noted, and tried again by the
  // next.
  absl::Status StandBy(GroupRecords::Reading reading);
  absl::Status CheckBelongs(const peer::Group& group, const stored::CopyLabel& label) const;
  absl::StatusOr<bool> HasData() const;
  bool IsTimeToClaim(const peer::Group& group, const Fence::State& state);
  bool AskForSuccessor(const peer::Group& group);
  absl::Status Found(GroupRecords::Reading reading);
  absl::Status Claim(GroupRecords::Reading reading);
  void Join(GroupRecords::Reading reading);

  const CopyOptions options_;
  const Dial dial_;
  const std::shared_ptr<Context> context_;
  GroupRecords groups_;
  Fence fence_;
  std::unique_ptr<Primary> primary_;
  std::atomic<Primary*> primary_view_ = nullptr;
  std::atomic<bool> switchover_ = false;

  // For the owner.
  bool has_read_ = false;
  uint64_t seen_term_ = 0;
  absl::Time seen_at_;                  // When that term was first read.
  std::optional<absl::Time> claim_at_;  // If it finds itself the primary of that term.
  stored::CopyLabel offer_;
  absl::Time offered_at_ = absl::InfinitePast();

  mutable absl::Mutex mu_;
  std::string address_ ABSL_GUARDED_BY(mu_);
  std::string problem_ ABSL_GUARDED_BY(mu_);
  bool woken_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace stepwell::server
