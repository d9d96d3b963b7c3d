#include "server/rpc/step_stream.h"

#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

// An estimate of a push's rows for each table, for sizing shared memory.
constexpr uint64_t kUsualRowBytes = uint64_t{3} << 20;

}  // namespace

absl::Status StepStream::Serve(v1::StepRequest& frame) {
  for (bool more = true; more;) {
    ASSIGN_OR_RETURN(const bool negotiated,
                     lane_.Negotiate(frame, [this] { return UsualBytes(); }));
    if (!negotiated && !frame.claim().empty()) {
      ASSIGN_OR_RETURN(Reading reading, target_.Fetch(frame.claim()));
      RETURN_IF_ERROR(Send(std::move(reading)));
    } else if (!negotiated) {
      RETURN_IF_ERROR(Stage(frame));
      if (frame.has_push()) RETURN_IF_ERROR(Answer(*frame.mutable_push()));
    }
    const bool in_turn = in_push_ && !lane_.has_memory();
    ASSIGN_OR_RETURN(more, in_turn ? stream_.ReadInTurn(frame) : stream_.Read(frame));
  }
  if (!in_push_) return absl::OkStatus();
  if (values_) RETURN_IF_ERROR(values_->Finish());
  return InvalidArgument("the stream ended in the middle of a push, which was dropped; set `push` ",
                         "on a push's last frame");
}

absl::StatusOr<uint64_t> StepStream::UsualBytes() {
  ASSIGN_OR_RETURN(const auto empty_push, target_.BeginPush());
  if (!empty_push) return 0;
  const TensorList& tensors = empty_push->tensors();
  uint64_t bytes = 1 + (stream_.is_tight() ? std::min<size_t>(tensors.tables().size(), 1)
                                           : tensors.tables().size()) *
                           kUsualRowBytes;
  for (const v1::Tensor& tensor : tensors.all()) bytes += ByteCount(tensor);
  return bytes;
}

absl::Status StepStream::Stage(const v1::StepRequest& frame) {
  if (!std::exchange(in_push_, true)) {
    ASSIGN_OR_RETURN(values_, target_.BeginPush());
  }
  return lane_.Receive(frame, frame.has_push(), [&](Payload& data) {
    return values_ ? values_->Add(frame.slices(), data) : absl::OkStatus();
  });
}

absl::Status StepStream::Answer(v1::Push& push) {
  in_push_ = false;
  encoding_ = push.encoding();
  const bool ahead = push.answer_ahead();
  Waiter waiter = stream_.MakeWaiter<v1::Update>();
  ASSIGN_OR_RETURN(std::optional<Reading> reading,
                   target_.Push(std::move(push), std::move(values_), waiter));
  if (reading) return Send(*std::move(reading));
  v1::Update staged;
  staged.set_staged(true);
  RETURN_IF_ERROR(stream_.Write(staged));
  if (!ahead) return absl::OkStatus();
  ASSIGN_OR_RETURN(Reading part, target_.AnswerAhead([this] { return stream_.CheckOpen(); }));
  return Send(std::move(part));
}

absl::Status StepStream::Send(Reading reading) {
  return lane_.Send<v1::StepRequest>(std::move(reading), encoding_);
}

}  // namespace stepwell::server
