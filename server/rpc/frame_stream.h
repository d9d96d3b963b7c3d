#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/status_macros.h"
#include "proto/frame_codec.h"
#include "proto/message_pipes.h"
#include "server/job/waiter.h"
#include "server/partition/staged_values.h"
#include "server/replica/context.h"
#include "server/replica/observer.h"
#include "server/replica/reading.h"
#include "server/rpc/security.h"
#include "server/rpc/traffic.h"
#include "server/rpc/update_writer.h"

namespace stepwell::server {

// One streaming call, as its handler sees it. Only that handler's thread may use it. Reads and
// writes block until the client has kept up or gone.
class FrameStream {
 public:
  using RawRead = std::function<bool(grpc::ByteBuffer&)>;
  using RawWrite = std::function<bool(const grpc::ByteBuffer&)>;

  // `draining` is the server's: once it is set, every wait ends with Unavailable. The
  // descriptor `drain_alert` is readable from then on.
  FrameStream(grpc::ServerContext& context, Caller& caller, RawRead read, RawWrite write,
              const std::atomic<bool>& draining, int drain_alert, const Context& server,
              Traffic& traffic);

  Caller& caller() { return caller_; }
  size_t frame_bytes() const { return traffic_.frame_bytes(); }

  bool is_tight() const { return traffic_.tight(); }
  // Fails if the server is stopping, the client has gone, or its token no longer allows the call.
  absl::Status CheckOpen() const;

  // Stops counting frame buffers against the memory budget, for a long call that sends no frames.
  void CarryNoFrames() { overhead_.reset(); }

  // From now on messages go through these, and not through gRPC.
  void UsePipes(std::unique_ptr<MessagePipes> pipes) { pipes_ = std::move(pipes); }

  // Reads the next message, leaving its data for Stage. False if the client has sent its last.
  absl::StatusOr<bool> Read(google::protobuf::MessageLite& message);
  // As Read, but first waits for a Traffic::Turn. Use it only when the client is known to have a
  // frame ready, since other streams may be waiting for the turn.
  absl::StatusOr<bool> ReadInTurn(google::protobuf::MessageLite& message);

  // The data of the frame just read.
  Payload& payload() { return decoder_.payload(); }

  // Passes that data to `consume`, and then frees it.
  absl::Status Consume(absl::FunctionRef<absl::Status(Payload&)> consume);
  // Adds the frame just read to `values`. `slices` come from that frame's message.
  absl::Status Stage(const Slices& slices, StagedValues& values);

  // Stages the frame just read and all that follow it, and checks that they are complete.
  template <typename Request>
  absl::Status StageAll(const Request& first, StagedValues& values);

  // Writes a message that has no data.
  absl::Status Write(const google::protobuf::MessageLite& message);

  // Writes an encoded frame, with its data. Must not be called once pipes are in use.
  absl::Status WriteFrame(const grpc::ByteBuffer& frame);

  // Writes a whole update, with its data in the messages or wherever `sink` puts it.
  absl::Status Send(Reading reading, const v1::Encoding& encoding);
  absl::Status Send(Reading reading, const v1::Encoding& encoding, FrameSink& sink);

  // Returns a waiter that reports to the client, in `Response`s that have `waiting` set.
  template <typename Response>
  Waiter MakeWaiter();

 private:
  absl::Status ReadFromPipe(grpc::ByteBuffer& frame);

  grpc::ServerContext& context_;
  Caller& caller_;
  const RawRead read_;
  const RawWrite write_;
  const std::atomic<bool>& draining_;
  const int drain_alert_;
  Observer& observer_;
  Traffic& traffic_;
  std::optional<MemoryBudget::Overhead> overhead_;
  std::unique_ptr<MessagePipes> pipes_;
  FrameDecoder decoder_;
  std::optional<Traffic::Turn> turn_;  // For the frame in `decoder_`.
  // A server that runs on one thread has no other to end a wait, so its calls never sleep.
  const std::atomic<bool> never_sleeps_;
};

template <typename Request>
absl::Status FrameStream::StageAll(const Request& first, StagedValues& values) {
  RETURN_IF_ERROR(Stage(first.slices(), values));
  for (Request next;;) {
    ASSIGN_OR_RETURN(const bool more, ReadInTurn(next));
    RETURN_IF_ERROR(values.kept());
    if (!more) return values.Finish();
    RETURN_IF_ERROR(Stage(next.slices(), values));
  }
}

template <typename Response>
Waiter FrameStream::MakeWaiter() {
  const auto report = [this](const std::string& reason) -> absl::Status {
    RETURN_IF_ERROR(CheckOpen());
    Response notice;
    notice.mutable_waiting()->set_reason(reason);
    return Write(notice);
  };
  return Waiter(report, never_sleeps_ ? &never_sleeps_ : &draining_,
                [this] { return context_.IsCancelled(); });
}

}  // namespace stepwell::server
