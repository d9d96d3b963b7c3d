#include "server/rpc/frame_stream.h"

#include <utility>

#include "base/errors.h"
#include "server/rpc/frame_sinks.h"

namespace stepwell::server {
namespace {

// How often a wait on a pipe checks that the call is still open. A client that dies closes its
// pipes, but not if a child that it has forked holds them too.
constexpr absl::Duration kPipePause = absl::Seconds(5);

absl::Status Stopping() { return Unavailable("the server is stopping"); }
absl::Status ClientGone() { return absl::CancelledError("the client has gone"); }

}  // namespace

FrameStream::FrameStream(grpc::ServerContext& context, Caller& caller, RawRead read, RawWrite write,
                         const std::atomic<bool>& draining, int drain_alert, const Context& server,
                         Traffic& traffic)
    : context_(context),
      caller_(caller),
      read_(std::move(read)),
      write_(std::move(write)),
      draining_(draining),
      drain_alert_(drain_alert),
      observer_(server.observer),
      traffic_(traffic),
      overhead_(std::in_place, traffic.budget(), traffic.stream_bytes()),
      never_sleeps_(server.options.manual) {}

absl::StatusOr<bool> FrameStream::Read(google::protobuf::MessageLite& message) {
  grpc::ByteBuffer frame;
  if (pipes_) RETURN_IF_ERROR(ReadFromPipe(frame));
  const bool more = pipes_ || read_(frame);
  if (draining_) return Stopping();
  if (!more) {
    if (context_.IsCancelled()) return ClientGone();
    return false;
  }
  RETURN_IF_ERROR(caller_.Check().status());
  RETURN_IF_ERROR(decoder_.Decode(frame, message));
  return true;
}

absl::Status FrameStream::ReadFromPipe(grpc::ByteBuffer& frame) {
  const auto message = pipes_->Read({kPipePause, [&] { return CheckOpen().ok(); }, drain_alert_});
  if (absl::IsCancelled(message.status())) RETURN_IF_ERROR(CheckOpen());
  RETURN_IF_ERROR(message.status());
  const grpc::Slice bytes(message->data(), message->size());
  frame = grpc::ByteBuffer(&bytes, 1);
  return absl::OkStatus();
}

absl::StatusOr<bool> FrameStream::ReadInTurn(google::protobuf::MessageLite& message) {
  turn_.emplace(traffic_);
  absl::StatusOr<bool> more = Read(message);
  if (!more.value_or(false)) turn_.reset();
  return more;
}

absl::Status FrameStream::Stage(const Slices& slices, StagedValues& values) {
  return Consume([&](Payload& data) { return values.Add(slices, data); });
}

absl::Status FrameStream::Consume(absl::FunctionRef<absl::Status(Payload&)> consume) {
  observer_.OnReceived(decoder_.payload().size());
  absl::Status status = consume(decoder_.payload());
  decoder_ = {};  // Otherwise each waiting worker would hold on to a frame.
  turn_.reset();
  return status;
}

absl::Status FrameStream::Write(const google::protobuf::MessageLite& message) {
  if (pipes_) {
    const auto is_open = [&] { return CheckOpen().ok(); };
    if (pipes_->Write(message.SerializeAsString(), {kPipePause, is_open, drain_alert_})) {
      return absl::OkStatus();
    }
    return draining_ ? Stopping() : ClientGone();
  }
  const grpc::Slice bytes(message.SerializeAsString());
  return WriteFrame(grpc::ByteBuffer(&bytes, 1));
}

absl::Status FrameStream::Send(Reading reading, const v1::Encoding& encoding) {
  InlineSink sink(*this);
  return Send(std::move(reading), encoding, sink);
}

absl::Status FrameStream::Send(Reading reading, const v1::Encoding& encoding, FrameSink& sink) {
  return WriteUpdate(std::move(reading), encoding, sink, observer_);
}

absl::Status FrameStream::WriteFrame(const grpc::ByteBuffer& frame) {
  return write_(frame) ? absl::OkStatus() : ClientGone();
}

absl::Status FrameStream::CheckOpen() const {
  if (draining_) return Stopping();
  if (context_.IsCancelled()) return ClientGone();
  return caller_.Check().status();
}

}  // namespace stepwell::server
