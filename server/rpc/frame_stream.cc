#include "server/rpc/frame_stream.h"

#include <utility>

#include "base/errors.h"
#include "server/rpc/frame_sinks.h"

namespace stepwell::server {
namespace {

absl::Status Stopping() { return Unavailable("the server is stopping"); }
absl::Status ClientGone() { return absl::CancelledError("the client has gone"); }

}  // namespace

FrameStream::FrameStream(grpc::ServerContext& context, Caller& caller, RawRead read, RawWrite write,
                         const std::atomic<bool>& draining, Observer& observer, Traffic& traffic)
    : context_(context),
      caller_(caller),
      read_(std::move(read)),
      write_(std::move(write)),
      draining_(draining),
      observer_(observer),
      traffic_(traffic),
      overhead_(std::in_place, traffic.budget(), traffic.stream_bytes()) {}

absl::StatusOr<bool> FrameStream::Read(google::protobuf::MessageLite& message) {
  grpc::ByteBuffer frame;
  const bool more = read_(frame);
  if (draining_) return Stopping();
  if (!more) {
    if (context_.IsCancelled()) return ClientGone();
    return false;
  }
  RETURN_IF_ERROR(caller_.Check().status());
  RETURN_IF_ERROR(decoder_.Decode(frame, message));
  return true;
}

absl::StatusOr<bool> FrameStream::ReadInTurn(google::protobuf::MessageLite& message) {
  turn_.emplace(traffic_);
  absl::StatusOr<bool> more = Read(message);
  if (!more.value_or(false)) turn_.reset();
  return more;
}

absl::Status FrameStream::Stage(const Slices& slices, StagedValues& values) {
  observer_.OnReceived(decoder_.payload().size());
  absl::Status status = values.Add(slices, decoder_.payload());
  decoder_ = {};  // Or each waiting worker would hold on to a frame.
  turn_.reset();
  return status;
}

absl::Status FrameStream::Write(const google::protobuf::MessageLite& message) {
  const grpc::Slice bytes(message.SerializeAsString());
  return WriteFrame(grpc::ByteBuffer(&bytes, 1));
}

absl::Status FrameStream::Send(Reading reading, const v1::Encoding& encoding) {
  InlineSink sink(*this);
  return Send(std::move(reading), encoding, sink);
}

absl::Status FrameStream::Send(Reading reading, const v1::Encoding& encoding, FrameSink& sink) {
  ASSIGN_OR_RETURN(const uint64_t bytes, WriteUpdate(std::move(reading), encoding, sink));
  observer_.OnSent(bytes);
  return absl::OkStatus();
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
