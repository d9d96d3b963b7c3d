#include "client/cpp/grpc_call.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "absl/time/clock.h"
#include "proto/channel.h"
#include "proto/frame_codec.h"
#include "proto/grpc_status.h"

namespace stepwell {
inline namespace client {
namespace {

// How often a call that waits for its channel looks up from it.
constexpr absl::Duration kConnectPoll = absl::Milliseconds(50);

// gRPC reports a connection that went away under any of these codes. The protocol gives the server
// no use for them, and every call is safe to repeat.
bool IsBrokenStream(const absl::Status& status) {
  return absl::IsCancelled(status) || absl::IsUnknown(status) || absl::IsInternal(status);
}

std::string PathOf(const std::string& method) {
  return method.starts_with('/') ? method : "/stepwell.v1.ParameterServer/" + method;
}

class GrpcCall final : public Call {
 public:
  GrpcCall(Channel& channel, const std::string& method, std::optional<size_t> shard)
      : channel_(channel), path_(PathOf(method)) {
    if (shard) context_->AddMetadata(kShardHeader, std::to_string(*shard));
  }

  ~GrpcCall() override {
    if (!finish_.ok) context_->TryCancel();
    for (const Operation* operation : {&write_, &read_, &finish_}) {
      Await(*operation, absl::InfiniteFuture());
    }
    // A cancelled stream holds its unsent slices until the call itself is gone.
    stream_.reset();
    context_.reset();
    encoder_ = FrameEncoder();
    AwaitLoans(absl::InfiniteFuture());

    queue_.Shutdown();
    while (Poll(absl::InfiniteFuture())) {
    }
  }

  void Borrow(std::span<const std::byte> bytes) override {
    if (!loan_) {
      ++loans_;
      loan_ = std::shared_ptr<std::atomic<int>>(&loans_, [](std::atomic<int>* loans) { --*loans; });
    }
    encoder_.Borrow(bytes, loan_);
  }

  std::span<std::byte> Extend(size_t size) override { return encoder_.Extend(size); }

  size_t room() const override { return kFrameBytes - std::min(kFrameBytes, encoder_.size()); }

  absl::Status Write(const Message& header, absl::Time deadline) override {
    return Send(header, grpc::WriteOptions(), deadline);
  }

  absl::Status WriteLast(const Message& header, absl::Time deadline) override {
    return Send(header, grpc::WriteOptions().set_last_message(), deadline);
  }

  absl::Status Read(Message& header, absl::Time deadline) override {
    RETURN_IF_ERROR(Start(deadline));
    stream_->Read(&received_, read_.Begin());
    if (!Await(read_, deadline)) return Timeout();
    if (!read_.ok) return WhyItEnded(deadline);
    const absl::Status decoded = decoder_.Decode(received_, header);
    return decoded.ok() ? decoded : BrokenProtocol(decoded.message());
  }

  Payload& payload() override { return decoder_.payload(); }

  bool GiveBack(absl::Time deadline) override {
    return Await(write_, deadline) && write_.ok && AwaitLoans(deadline);
  }

  void AwaitEnd(absl::Time deadline) override {
    if (stream_) WhyItEnded(deadline).IgnoreError();
  }

  void Cancel() override {
    cancelled_ = true;
    context_->TryCancel();
  }

 private:
  // gRPC allows one operation of each kind at a time. Its address is its tag in the queue.
  struct Operation {
    void* Begin() {
      pending = true;
      return this;
    }

    bool pending = false;
    bool ok = false;
  };

  // gRPC's own wait_for_ready would tie the call to a channel whose lookups have backed off, and
  // whose certificates are out of date.
  absl::Status Start(absl::Time deadline) {
    while (!stream_) {
      const std::shared_ptr<grpc::Channel> channel = channel_.get();
      const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
      if (state == GRPC_CHANNEL_READY) {
        channel_.Sign(*context_);
        stream_ = grpc::GenericStub(channel).PrepareCall(&*context_, path_, &queue_);
        stream_->StartCall(write_.Begin());
        break;
      }
      if (cancelled_) return Unavailable("the call was cancelled");
      if (absl::Now() >= deadline) return Timeout();
      const absl::Time until = std::min(deadline, absl::Now() + kConnectPoll);
      const bool changed = channel->WaitForStateChange(state, absl::ToChronoTime(until));
      if (!changed && state == GRPC_CHANNEL_TRANSIENT_FAILURE) channel_.LookUpAgain();
    }
    return absl::OkStatus();
  }

  absl::Status Send(const Message& header, grpc::WriteOptions options, absl::Time deadline) {
    RETURN_IF_ERROR(Start(deadline));
    if (!Await(write_, deadline)) return Timeout();
    if (!write_.ok) return WhyItEnded(deadline);
    stream_->Write(Encode(header), options, write_.Begin());
    return absl::OkStatus();
  }

  // Not every message is a frame, with a `data` field for the encoder to write.
  grpc::ByteBuffer Encode(const Message& header) {
    if (encoder_.size() > 0) return encoder_.Finish(header);
    const grpc::Slice whole(header.SerializeAsString());
    return {&whole, 1};
  }

  // Never OK, for the caller expected more.
  absl::Status WhyItEnded(absl::Time deadline) {
    do {  // The status comes only after every message.
      stream_->Read(&received_, read_.Begin());
      if (!Await(read_, deadline)) return Timeout();
    } while (read_.ok);
    stream_->Finish(&status_, finish_.Begin());
    if (!Await(finish_, deadline)) return Timeout();

    absl::Status status = FromGrpc(status_, *context_);
    if (status.ok()) return Unavailable("the call ended without an answer");
    if (absl::IsUnauthenticated(status)) {
      return Restate(status, absl::StatusCode::kPermissionDenied, status.message());
    }
    return IsBrokenStream(status) ? Restate(status, Unavailable.code, status.message()) : status;
  }

  // Does gRPC's I/O until an operation completes. False if none did.
  bool Poll(absl::Time deadline) {
    void* tag = nullptr;
    bool ok = false;
    const auto event = queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(deadline));
    if (event != grpc::CompletionQueue::GOT_EVENT) return false;
    *static_cast<Operation*>(tag) = {.pending = false, .ok = ok};
    return true;
  }

  bool Await(const Operation& operation, absl::Time deadline) {
    while (operation.pending) {
      if (!Poll(deadline)) return false;
    }
    return true;
  }

  // Dropping a slice is no event in the queue, yet may need I/O that only polling does. This rarely
  // waits at all, since the slices of a push are gone long before its answer comes.
  bool AwaitLoans(absl::Time deadline) {
    loan_.reset();
    while (loans_ > 0) {
      if (absl::Now() >= deadline) return false;
      Poll(absl::Now() + absl::Milliseconds(1));
    }
    return true;
  }

  Channel& channel_;
  const std::string path_;
  std::atomic<bool> cancelled_ = false;

  grpc::CompletionQueue queue_;
  std::optional<grpc::ClientContext> context_{std::in_place};
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  Operation write_;
  Operation read_;
  Operation finish_;
  grpc::ByteBuffer received_;
  grpc::Status status_;

  // Borrowed slices share `loan_`, and whichever thread drops the last of them lowers `loans_`.
  std::atomic<int> loans_ = 0;
  std::shared_ptr<const void> loan_;
  FrameEncoder encoder_;
  FrameDecoder decoder_;
};

}  // namespace

std::unique_ptr<Call> StartGrpcCall(Channel& channel, const std::string& method,
                                    std::optional<size_t> shard) {
  return std::make_unique<GrpcCall>(channel, method, shard);
}

}  // namespace client
}  // namespace stepwell
