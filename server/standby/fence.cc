#include "server/standby/fence.h"

#include <optional>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::server {

Fence::Fence(Context& context, stored::CopyLabel label, std::function<void()> wake)
    : context_(context), wake_(std::move(wake)), state_{.label = std::move(label)} {}

Fence::State Fence::state() const {
  const absl::MutexLock lock(&mu_);
  return state_;
}

v1::ReplicationStatus::Copy Fence::figures() const {
  v1::ReplicationStatus::Copy figures;
  figures.set_comparisons(comparisons_.made);
  figures.set_mismatches(comparisons_.mismatched);
  const absl::MutexLock lock(&mu_);
  if (receiver_) figures.set_lag_seconds(absl::ToDoubleSeconds(receiver_->lag()));
  return figures;
}

void Fence::Offer(const stored::CopyLabel& offer) {
  const absl::MutexLock lock(&mu_);
  offer_ = offer;
}

stored::CopyLabel Fence::Withdraw() {
  const absl::MutexLock gate(&gate_);
  const absl::MutexLock lock(&mu_);
  offer_.Clear();
  return state_.label;
}

absl::Status Fence::Relabel(const stored::CopyLabel& label) {
  const absl::MutexLock gate(&gate_);
  return Store(label, /*promoted=*/false);
}

absl::Status Fence::Promote(uint64_t term) {
  const absl::MutexLock gate(&gate_);
  stored::CopyLabel label = state().label;
  label.set_term(term);
  return Store(label, /*promoted=*/true);
}

absl::Status Fence::Store(const stored::CopyLabel& label, bool promoted) {
  absl::ReleasableMutexLock lock(&mu_);
  const std::shared_ptr<Receiver> receiver = std::exchange(receiver_, nullptr);
  state_ = {.label = state_.label, .heard_at = state_.heard_at};
  offer_.Clear();
  lock.Release();
  // A failed promotion may have left replicas there, which are now out of date.
  context_.warm->Clear();
  if (receiver) receiver->Close(promoted);
  RETURN_IF_ERROR(context_.volume.WriteCopyLabel(label));
  const absl::MutexLock relock(&mu_);
  state_.label = label;
  return absl::OkStatus();
}

absl::Status Fence::TakeUpOffer(const peer::Parcel& parcel) {
  const auto offer = [&]() -> std::optional<stored::CopyLabel> {
    const absl::MutexLock lock(&mu_);
    if (offer_.id() == 0 || offer_.id() != parcel.copy() || offer_.term() != parcel.term()) {
      return std::nullopt;
    }
    state_.heard_at = context_.options.clock();
    return offer_;
  };
  if (!offer()) return absl::OkStatus();
  const absl::MutexLock gate(&gate_);
  const std::optional<stored::CopyLabel> label = offer();
  if (!label) return absl::OkStatus();
  RETURN_IF_ERROR(Store(*label, /*promoted=*/false));
  const absl::MutexLock lock(&mu_);
  receiver_ = std::make_shared<Receiver>(context_, comparisons_);
  state_.following = true;
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Receiver>> Fence::Admit(const peer::Parcel& parcel) {
  RETURN_IF_ERROR(context_.volume.health());
  const absl::MutexLock lock(&mu_);
  if (parcel.term() < state_.label.term()) {
    return Fenced("term ", parcel.term(), " has been followed by term ", state_.label.term());
  }
  if (!receiver_ || parcel.term() != state_.label.term() || parcel.copy() != state_.label.id()) {
    return Unavailable("it has restarted, or another server has its address");
  }
  state_.heard_at = context_.options.clock();
  state_.asked_to_take_over |= parcel.has_take_over();
  return receiver_;
}

absl::StatusOr<peer::Answer> Fence::Receive(NextParcel next) {
  peer::Parcel parcel;
  ASSIGN_OR_RETURN(bool more, next(parcel));
  if (!more) return InvalidArgument("the shipment is empty");
  RETURN_IF_ERROR(TakeUpOffer(parcel));
  std::shared_ptr<Receiver> receiver;
  {
    const absl::ReaderMutexLock gate(&gate_);
    ASSIGN_OR_RETURN(receiver, Admit(parcel));
  }
  if (parcel.has_take_over()) wake_();
  if (parcel.has_ping() || parcel.has_take_over()) {
    peer::Answer answer;
    *answer.mutable_figures() = figures();
    return answer;
  }

  peer::Parcel sender;
  sender.set_term(parcel.term());
  sender.set_copy(parcel.copy());
  Receiver::Delivery delivery(*receiver);
  while (more) {
    {
      const absl::ReaderMutexLock gate(&gate_);
      RETURN_IF_ERROR(Admit(sender).status());
      RETURN_IF_ERROR(delivery.Take(parcel));
    }
    parcel.Clear();
    ASSIGN_OR_RETURN(more, next(parcel));
  }
  const absl::ReaderMutexLock gate(&gate_);
  RETURN_IF_ERROR(Admit(sender).status());
  return delivery.Finish();
}

}  // namespace stepwell::server
