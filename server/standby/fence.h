#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/standby/receiver.h"

namespace stepwell::server {

// The fence around a copy's volume: it knows which copy this is, and takes shipments only from the
// primary that it has offered itself to, and from no earlier term than it has seen. Thread-safe;
// calls block, unless they say otherwise.
class Fence {
 public:
  // Fills in the next parcel, or returns false after the last.
  using NextParcel = absl::FunctionRef<absl::StatusOr<bool>(peer::Parcel&)>;

  // `label` is the volume's. `wake` is called when a primary asks it to take over, and does not
  // block.
  Fence(Context& context, stored::CopyLabel label, std::function<void()> wake);

  absl::StatusOr<peer::Answer> Receive(NextParcel next);

  // Says that this copy has asked to be caught up under that id. The first parcel for it makes the
  // offer the volume's label, so a record of its having been in sync holds until then.
  void Offer(const stored::CopyLabel& offer);
  // Withdraws an offer that has not been taken up, and returns the label, which then stays as it
  // is.
  stored::CopyLabel Withdraw();
  // Stores a label that no primary has shipped to.
  absl::Status Relabel(const stored::CopyLabel& label);
  // Takes no more shipments, for good, and stores `term`. The replicas are left in the context.
  absl::Status Promote(uint64_t term);

  // These do not block.

  struct State {
    stored::CopyLabel label;
    bool following = false;  // It has had parcels under that label since this process started.
    absl::Time heard_at = absl::InfinitePast();
    bool asked_to_take_over = false;
  };
  State state() const ABSL_LOCKS_EXCLUDED(mu_);
  v1::ReplicationStatus::Copy figures() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Status TakeUpOffer(const peer::Parcel& parcel) ABSL_LOCKS_EXCLUDED(gate_);
  // The receiver for `parcel`, if that may pass.
  absl::StatusOr<std::shared_ptr<Receiver>> Admit(const peer::Parcel& parcel);
  absl::Status Store(const stored::CopyLabel& label, bool promoted)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(gate_);

  Context& context_;
  const std::function<void()> wake_;
  Comparisons comparisons_;

  // Shared while a parcel is written, though not while one is awaited. Held alone to change the
  // label.
  absl::Mutex gate_ ABSL_ACQUIRED_BEFORE(mu_);
  mutable absl::Mutex mu_;
  State state_ ABSL_GUARDED_BY(mu_);
  stored::CopyLabel offer_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<Receiver> receiver_ ABSL_GUARDED_BY(mu_);  // Null unless it is following.
};

}  // namespace stepwell::server
