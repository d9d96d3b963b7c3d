#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/standby/receiver.h"

namespace stepwell::server {

// Guards a copy's volume against the wrong primary. It holds the label that identifies the copy,
// accepts shipments only from the primary that the copy asked to catch it up, and refuses any term
// earlier than the label's. Thread-safe; calls block, unless they say otherwise.
class Fence {
 public:
  // Fills in the next parcel, or returns false after the last.
  using NextParcel = absl::FunctionRef<absl::StatusOr<bool>(peer::Parcel&)>;

  // `label` is the one that the volume has now. `wake` is called when a primary asks this copy to
  // take over, and must not block.
  Fence(Context& context, stored::CopyLabel label, std::function<void()> wake);

  // Receives one shipment. Fails with Fenced if its term has been superseded.
  absl::StatusOr<peer::Answer> Receive(NextParcel next);

  // Notes that this copy has asked to be caught up under the id in `offer`. The offer becomes the
  // volume's label only when the first parcel for that id arrives. Until then the copy keeps its
  // old id, and so is still in sync if the arbiter's record says that it is.
  void Offer(const stored::CopyLabel& offer);
  // Withdraws any offer that no primary has taken up. Returns the label, which no shipment can
  // change afterwards.
  stored::CopyLabel Withdraw();
  // Stores a new label, and stops following any primary.
  absl::Status Relabel(const stored::CopyLabel& label);
  // Stops accepting shipments for good, and stores `term`. It leaves the replayed replicas in the
  // context, for the new primary to use.
  absl::Status Promote(uint64_t term);

  // These do not block.

  struct State {
    stored::CopyLabel label;
    bool following = false;  // Whether this process has received parcels under `label`.
    absl::Time heard_at = absl::InfinitePast();
    bool asked_to_take_over = false;
  };
  State state() const ABSL_LOCKS_EXCLUDED(mu_);
  v1::ReplicationStatus::Copy figures() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Status TakeUpOffer(const peer::Parcel& parcel) ABSL_LOCKS_EXCLUDED(gate_);
  // Returns the receiver for `parcel`, or fails if its term or its copy is not the label's.
  absl::StatusOr<std::shared_ptr<Receiver>> Admit(const peer::Parcel& parcel);
  absl::Status Store(const stored::CopyLabel& label, bool promoted)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(gate_);

  Context& context_;
  const std::function<void()> wake_;
  Comparisons comparisons_;

  // Held shared while a parcel is written, but not while waiting for one. Held exclusively to
  // change the label.
  absl::Mutex gate_ ABSL_ACQUIRED_BEFORE(mu_);
  mutable absl::Mutex mu_;
  State state_ ABSL_GUARDED_BY(mu_);
  stored::CopyLabel offer_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<Receiver> receiver_ ABSL_GUARDED_BY(mu_);  // Null unless it is following.
};

}  // namespace stepwell::server
