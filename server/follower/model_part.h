#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/follower/inbox.h"
#include "server/follower/parking.h"
#include "server/follower/part_state.h"
#include "server/follower/part_store.h"
#include "server/model/model_store.h"

namespace stepwell::server {

// A follower's part of one model, for many threads: a monitor around its PartState. It has nothing
// in memory until an order says where the model is. Calls may block.
class ModelPart {
 public:
  ModelPart(Context& context, const peer::Anchor& anchor);

  const std::string& name() const { return name_; }
  // As of the latest order. These do not block.
  uint64_t generation() const { return generation_; }
  bool unsaved() const { return ticket_ > snapshot_; }
  bool undecided() const { return proposed_ > ticket_; }
  void NoteProposal(uint64_t ticket) { proposed_ = ticket; }
  PartOverview Survey() const ABSL_LOCKS_EXCLUDED(overview_mu_);

  // Any order but a sweep. peer.proto has their contracts.
  absl::StatusOr<peer::Report> Obey(const peer::Order& order);

  // An empty push for the caller to fill, or null if the part is not in the session's generation.
  std::unique_ptr<StagedValues> BeginPush(const v1::Session& session);
  void Stage(const v1::Session& session, uint64_t sequence, std::unique_ptr<StagedValues> values);

  // Unavailable if the part no longer has that step, or does not have it yet.
  absl::StatusOr<PinnedTensors> Fetch(const peer::Claim& claim);

  // As in PartState.
  bool GiveUpCaches();
  void ExpirePins();
  absl::Status JournalDecision();

  // Frees the part's memory and disk, and refuses every later order.
  absl::Status Remove();

 private:
  // An upload that is still arriving.
  struct Delivery {
    uint64_t first_ticket = 0;
    stored::JournalEntry entry;
    std::vector<BufferRef> chunks;
  };

  absl::StatusOr<peer::Report> ObeyInTurn(const peer::Order& order);
  absl::Status Reach(const peer::Anchor& anchor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Reload(const peer::Anchor& anchor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  absl::Status Step(const peer::Order& order, peer::Report& vote)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Upload(const peer::Order& order, peer::Report& report)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Receive(const peer::Order::Parcel& parcel) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status WriteRows(const peer::Order& order) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Unload(const peer::Anchor& anchor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Capture(uint64_t ticket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Restore(const peer::Order& order) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  absl::Status Save(const peer::Order::Save& save);
  absl::Status Open(const peer::Order& order);
  // In the record that the order names, or else in `tables`.
  absl::Status LookUp(const peer::Order::LookUp& order, TableSet* tables,
                      peer::Report& report) const;
  absl::Status Prune(const peer::Order& order);

  Context& context_;
  const uint64_t id_;
  const std::string name_;
  const PartStore store_;
  std::atomic<uint64_t> generation_ = 0;
  std::atomic<uint64_t> ticket_ = 0;
  std::atomic<uint64_t> snapshot_ = 0;
  std::atomic<uint64_t> proposed_ = 0;

  absl::Mutex mu_;
  bool removed_ ABSL_GUARDED_BY(mu_) = false;
  uint64_t last_order_ ABSL_GUARDED_BY(mu_) = 0;
  std::unique_ptr<PartState> state_ ABSL_GUARDED_BY(mu_);  // Null until the first order.
  Inbox inbox_ ABSL_GUARDED_BY(mu_);
  std::optional<Delivery> delivery_ ABSL_GUARDED_BY(mu_);
  std::vector<BufferRef> rows_ ABSL_GUARDED_BY(mu_);  // From the parcels so far.
  uint32_t parcels_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t last_restore_ ABSL_GUARDED_BY(mu_) = 0;  // Its ticket, which names its record.
  // The last anchor that proved out of reach, and why. Trying again would read the whole part.
  std::string unreachable_ ABSL_GUARDED_BY(mu_);
  absl::Status why_unreachable_ ABSL_GUARDED_BY(mu_);

  // Never held for long.
  mutable absl::Mutex overview_mu_ ABSL_ACQUIRED_AFTER(mu_);
  PartOverview overview_ ABSL_GUARDED_BY(overview_mu_);

  Parking<PinnedTensors> readings_;
  Parking<Image> images_;
};

}  // namespace stepwell::server
