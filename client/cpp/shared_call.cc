#include "client/cpp/shared_call.h"

#include <algorithm>
#include <utility>

#include "base/copy.h"
#include "base/status_macros.h"
#include "proto/shared_ring.h"

namespace stepwell {
inline namespace client {
namespace {

// A Step call that keeps each frame's data in a slot of a ring, and sends only the rest.
class SharedCall final : public Call {
 public:
  SharedCall(std::unique_ptr<Call> call, std::unique_ptr<SharedRing> ring)
      : call_(std::move(call)), ring_(std::move(ring)) {}

  void Borrow(std::span<const std::byte> bytes) override {
    CopyBlock(bytes, Extend(bytes.size()).data());
  }

  std::span<std::byte> Extend(size_t size) override {
    return ring_->next_slot().subspan(std::exchange(filled_, filled_ + size), size);
  }

  size_t room() const override { return ring_->next_slot().size() - filled_; }

  bool shares_memory() const override { return true; }

  absl::Status Write(const Message& header, absl::Time deadline) override {
    request_.Clear();
    request_.CheckTypeAndMergeFrom(header);
    if (!request_.claim().empty()) return call_->Write(request_, deadline);  // Not a frame.
    *request_.mutable_shared() = ring_->Send(std::exchange(filled_, 0));
    RETURN_IF_ERROR(call_->Write(request_, deadline));
    if (request_.has_push()) ring_->Restart();
    while (ring_->full()) {
      RETURN_IF_ERROR(call_->Read(update_, deadline));
      if (!update_.released()) return BrokenProtocol("an update began in the middle of a push");
      ring_->NoteReleased();
    }
    return absl::OkStatus();
  }

  absl::Status WriteLast(const Message& header, absl::Time deadline) override {
    return call_->WriteLast(header, deadline);
  }

  absl::Status Read(Message& header, absl::Time deadline) override {
    // The caller is done with the previous frame.
    if (update_.has_shared() && !update_.last()) {
      request_.Clear();
      request_.set_released(true);
      RETURN_IF_ERROR(call_->Write(request_, deadline));
    }
    do {
      RETURN_IF_ERROR(call_->Read(update_, deadline));
    } while (update_.released());
    header.Clear();
    header.CheckTypeAndMergeFrom(update_);

    if (!update_.has_shared()) return absl::OkStatus();
    const auto data = ring_->Find(update_.shared());
    if (!data.ok()) return BrokenProtocol(data.status().message());
    call_->payload() = Payload(*data);
    return absl::OkStatus();
  }

  Payload& payload() override { return call_->payload(); }
  bool GiveBack(absl::Time deadline) override { return call_->GiveBack(deadline); }
  void AwaitEnd(absl::Time deadline) override { call_->AwaitEnd(deadline); }
  void Cancel() override { call_->Cancel(); }

 private:
  const std::unique_ptr<Call> call_;
  const std::unique_ptr<SharedRing> ring_;
  size_t filled_ = 0;  // Of the next slot.
  v1::StepRequest request_;
  v1::Update update_;  // The last that was read.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Call>> TryToShareMemory(std::unique_ptr<Call> call,
                                                       const v1::Session& session,
                                                       absl::Time deadline) {
  v1::StepRequest request;
  *request.mutable_session() = session;
  request.set_want_shared_memory(true);
  RETURN_IF_ERROR(call->Write(request, deadline));
  v1::Update answer;
  RETURN_IF_ERROR(call->Read(answer, deadline));

  auto ring = SharedRing::Attach(answer.shared_memory());
  if (!ring.ok()) return call;
  return std::make_unique<SharedCall>(std::move(call), *std::move(ring));
}

}  // namespace client
}  // namespace stepwell
