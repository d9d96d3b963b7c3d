#include "client/cpp/shared_call.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/time/clock.h"
#include "base/copy.h"
#include "base/status_macros.h"
#include "proto/message_pipes.h"
#include "proto/shared_ring.h"

namespace stepwell {
inline namespace client {
namespace {

// How soon a wait on a pipe notices that another thread has cancelled it, or that its server has
// been replaced.
constexpr absl::Duration kCancelPause = absl::Milliseconds(100);

bool IsFrame(const v1::StepRequest& request) { return request.claim().empty(); }
bool IsFrame(const v1::LookupRequest& /*request*/) { return true; }
bool IsLastFrame(const v1::StepRequest& request) { return request.has_push(); }
bool IsLastFrame(const v1::LookupRequest& request) { return request.last(); }

// A Step or Lookup call that keeps each frame's data in a slot of a ring, and sends only the
// frame's header. Headers go through `pipes` if there are any, and otherwise through gRPC.
template <typename Request>
class SharedCall final : public Call {
 public:
  SharedCall(std::unique_ptr<Call> call, std::unique_ptr<SharedRing> ring,
             std::unique_ptr<MessagePipes> pipes)
      : call_(std::move(call)), ring_(std::move(ring)), pipes_(std::move(pipes)) {}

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
    if (!IsFrame(request_)) return SendRequest(deadline);
    *request_.mutable_shared() = ring_->Send(std::exchange(filled_, 0));
    RETURN_IF_ERROR(SendRequest(deadline));
    if (IsLastFrame(request_)) ring_->Restart();
    while (ring_->full()) {
      RETURN_IF_ERROR(ReadUpdate(deadline));
      if (!update_.released()) return BrokenProtocol("an update began in the middle of a request");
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
      RETURN_IF_ERROR(SendRequest(deadline));
    }
    do {
      RETURN_IF_ERROR(ReadUpdate(deadline));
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
  bool GiveBack(absl::Time deadline) override { return pipes_ || call_->GiveBack(deadline); }
  void AwaitEnd(absl::Time deadline) override { call_->AwaitEnd(deadline); }
  absl::Status CheckServer(absl::Duration waited) override { return call_->CheckServer(waited); }
  void Cancel() override {
    cancelled_ = true;
    call_->Cancel();
  }

 private:
  absl::Status SendRequest(absl::Time deadline) {
    if (!pipes_) return call_->Write(request_, deadline);
    sent_at_ = absl::Now();
    const auto goes_on = [&] { return GoesOn(deadline); };
    if (pipes_->Write(request_.SerializeAsString(), {kCancelPause, goes_on}))
      return absl::OkStatus();
    return WhyPipesFailed(deadline);
  }

  absl::Status ReadUpdate(absl::Time deadline) {
    if (!pipes_) return call_->Read(update_, deadline);
    const auto message = pipes_->Read(
        {std::min(kCancelPause, deadline - absl::Now()), [&] { return GoesOn(deadline); }});
    if (!message.ok()) return WhyPipesFailed(deadline);
    if (update_.ParseFromArray(message->data(), static_cast<int>(message->size()))) {
      return absl::OkStatus();
    }
    return BrokenProtocol("a message is not a valid update");
  }

  bool GoesOn(absl::Time deadline) {
    const absl::Time now = absl::Now();
    return !cancelled_ && now < deadline && CheckServer(now - sent_at_).ok();
  }

  absl::Status WhyPipesFailed(absl::Time deadline) {
    RETURN_IF_ERROR(call_->Read(update_, deadline));
    return BrokenProtocol("a message came after the pipes had been closed");
  }

  const std::unique_ptr<Call> call_;
  const std::unique_ptr<SharedRing> ring_;
  const std::unique_ptr<MessagePipes> pipes_;  // May be null.
  std::atomic<bool> cancelled_ = false;
  absl::Time sent_at_;  // When a request last went into the pipes.
  size_t filled_ = 0;   // Of the next slot.
  Request request_;
  v1::Update update_;  // The last that was read.
};

}  // namespace

template <typename Request>
absl::StatusOr<std::unique_ptr<Call>> TryToShareMemory(std::unique_ptr<Call> call, Request request,
                                                       absl::Time deadline) {
  request.set_want_shared_memory(true);
  request.set_want_pipes(true);
  RETURN_IF_ERROR(call->Write(request, deadline));
  v1::Update answer;
  RETURN_IF_ERROR(call->Read(answer, deadline));

  auto ring = SharedRing::Attach(answer.shared_memory());
  if (!ring.ok()) return call;
  std::unique_ptr<MessagePipes> pipes =
      MessagePipes::Attach(answer.shared_memory()).value_or(nullptr);
  if (pipes) {
    request.Clear();
    request.set_use_pipes(true);
    RETURN_IF_ERROR(call->Write(request, deadline));
    // gRPC sends the message only while this thread waits on it. The next read reports a failure.
    static_cast<void>(call->GiveBack(deadline));
  }
  return std::make_unique<SharedCall<Request>>(std::move(call), *std::move(ring), std::move(pipes));
}

template absl::StatusOr<std::unique_ptr<Call>> TryToShareMemory(std::unique_ptr<Call>,
                                                                v1::StepRequest, absl::Time);
template absl::StatusOr<std::unique_ptr<Call>> TryToShareMemory(std::unique_ptr<Call>,
                                                                v1::LookupRequest, absl::Time);

}  // namespace client
}  // namespace stepwell
