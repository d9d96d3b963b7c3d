#include "client/cpp/grpc_call.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "base/copy.h"
#include "proto/channel.h"
#include "proto/frame_codec.h"
#include "proto/grpc_status.h"

namespace stepwell {
inline namespace client {
namespace {

// How often a call that waits for a connection checks for cancellation and for a new primary.
constexpr absl::Duration kConnectPoll = absl::Milliseconds(50);

// How often a call that waits for its server checks for a new primary, if there can be one.
constexpr absl::Duration kCheckPoll = absl::Milliseconds(100);

// If a server freezes, gRPC holds on to the bytes that a call has borrowed until keepalive drops
// the connection, which takes at most this long. So a call copies the bytes instead if its deadline
// is nearer than this, or if it may have to abandon a frozen primary for another.
constexpr absl::Duration kLongestLoan = absl::Seconds(45);

// How long a cancelled call is given to end, before a thread is left to wait for it.
constexpr absl::Duration kCancelTime = absl::Milliseconds(100);

// gRPC reports a connection that went away under any of these codes. The protocol gives the server
// no use for them, and every call is safe to repeat.
bool IsBrokenStream(const absl::Status& status) {
  return absl::IsCancelled(status) || absl::IsUnknown(status) || absl::IsInternal(status);
}

std::string PathOf(const std::string& method) {
  return method.starts_with('/') ? method : "/stepwell.v1.ParameterServer/" + method;
}

// gRPC allows one operation of each kind at a time. Its address is its tag in the queue.
struct Operation {
  void* Begin() {
    pending = true;
    return this;
  }

  bool pending = false;
  bool ok = false;
};

// All that gRPC may touch until a call has ended.
struct Rpc {
  // Blocks until gRPC has let go of everything.
  ~Rpc() {
    AwaitAll(absl::InfiniteFuture());
    // A cancelled stream holds its unsent slices until the call itself is gone.
    stream.reset();
    context.reset();
    AwaitLoans(absl::InfiniteFuture());

    queue.Shutdown();
    while (Poll(absl::InfiniteFuture())) {
    }
  }

  // Does gRPC's I/O until an operation completes. False if none did.
  bool Poll(absl::Time deadline) {
    void* tag = nullptr;
    bool ok = false;
    const auto event = queue.AsyncNext(&tag, &ok, absl::ToChronoTime(deadline));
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

  bool AwaitAll(absl::Time deadline) {
    return Await(write, deadline) && Await(read, deadline) && Await(finish, deadline);
  }

  // Waits for gRPC to drop every borrowed slice. The queue has no event for that, but it may need
  // I/O that only polling does. This rarely waits at all, since the slices of a push are gone long
  // before its answer comes.
  bool AwaitLoans(absl::Time deadline) {
    while (loans > 0) {
      if (absl::Now() >= deadline) return false;
      Poll(absl::Now() + absl::Milliseconds(1));
    }
    return true;
  }

  grpc::CompletionQueue queue;
  std::optional<grpc::ClientContext> context{std::in_place};
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  Operation write;
  Operation read;
  Operation finish;
  grpc::ByteBuffer received;
  grpc::Status status;
  std::atomic<int> loans = 0;
};

class GrpcCall final : public Call {
 public:
  GrpcCall(std::unique_ptr<Destination> destination, const std::string& method,
           std::optional<size_t> shard)
      : destination_(std::move(destination)), path_(PathOf(method)) {
    if (shard) rpc_->context->AddMetadata(kShardHeader, std::to_string(*shard));
  }

  ~GrpcCall() override {
    if (!rpc_->finish.ok) rpc_->context->TryCancel();
    encoder_ = FrameEncoder();
    loan_.reset();
    // Even a cancelled write lasts as long as its socket is blocked.
    if (rpc_->loans == 0 && !rpc_->AwaitAll(absl::Now() + kCancelTime)) {
      std::thread([rpc = std::move(rpc_)]() mutable { rpc.reset(); }).detach();
    }
  }

  void Borrow(std::span<const std::byte> bytes) override {
    if (last_deadline_ - absl::Now() < kLongestLoan || destination_->may_be_left()) {
      CopyBlock(bytes, Extend(bytes.size()).data());
      return;
    }
    if (!loan_) {
      ++rpc_->loans;
      loan_ = std::shared_ptr<std::atomic<int>>(&rpc_->loans,
                                                [](std::atomic<int>* loans) { --*loans; });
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
    rpc_->stream->Read(&rpc_->received, rpc_->read.Begin());
    RETURN_IF_ERROR(Await(rpc_->read, deadline));
    if (!rpc_->read.ok) return WhyItEnded(deadline);
    const absl::Status decoded = decoder_.Decode(rpc_->received, header);
    return decoded.ok() ? decoded : BrokenProtocol(decoded.message());
  }

  Payload& payload() override { return decoder_.payload(); }

  bool GiveBack(absl::Time deadline) override {
    loan_.reset();
    return Await(rpc_->write, deadline).ok() && rpc_->write.ok && rpc_->AwaitLoans(deadline);
  }

  void AwaitEnd(absl::Time deadline) override {
    if (rpc_->stream) Finish(deadline).IgnoreError();
  }

  absl::Status CheckServer(absl::Duration waited) override {
    absl::Status status = destination_->Check(waited);
    if (!status.ok()) Cancel();
    return status;
  }

  void Cancel() override {
    cancelled_ = true;
    rpc_->context->TryCancel();
  }

 private:
  // Waits for a connection, and starts the call. gRPC's wait_for_ready would tie the call to one
  // channel, whose name lookups may have backed off and whose certificates may be out of date.
  absl::Status Start(absl::Time deadline) {
    while (!rpc_->stream) {
      ASSIGN_OR_RETURN(const std::shared_ptr<Channel> chosen, destination_->Choose());
      const std::shared_ptr<grpc::Channel> channel = chosen->get();
      const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
      if (state == GRPC_CHANNEL_READY) {
        chosen->Sign(*rpc_->context);
        rpc_->stream = grpc::GenericStub(channel).PrepareCall(&*rpc_->context, path_, &rpc_->queue);
        rpc_->stream->StartCall(rpc_->write.Begin());
        break;
      }
      if (cancelled_) return Unavailable("the call was cancelled");
      if (absl::Now() >= deadline) return Timeout();
      RETURN_IF_ERROR(CheckServer(absl::Now() - sent_at_));
      const absl::Time until = std::min(deadline, absl::Now() + kConnectPoll);
      const bool changed = channel->WaitForStateChange(state, absl::ToChronoTime(until));
      if (changed || state != GRPC_CHANNEL_TRANSIENT_FAILURE) continue;
      chosen->LookUpAgain();
      destination_->NoteFailure(Unavailable("the server is unreachable"));
    }
    return absl::OkStatus();
  }

  absl::Status Await(const Operation& operation, absl::Time deadline) {
    while (operation.pending && destination_->may_be_left()) {
      const absl::Time now = absl::Now();
      RETURN_IF_ERROR(CheckServer(now - sent_at_));
      if (deadline - now <= kCheckPoll) break;
      rpc_->Await(operation, now + kCheckPoll);
    }
    return rpc_->Await(operation, deadline) ? absl::OkStatus() : Timeout();
  }

  absl::Status Send(const Message& header, grpc::WriteOptions options, absl::Time deadline) {
    last_deadline_ = deadline;
    sent_at_ = absl::Now();
    RETURN_IF_ERROR(Start(deadline));
    RETURN_IF_ERROR(Await(rpc_->write, deadline));
    if (!rpc_->write.ok) return WhyItEnded(deadline);
    rpc_->stream->Write(Encode(header), options, rpc_->write.Begin());
    return absl::OkStatus();
  }

  // Not every message is a frame, with a `data` field for the encoder to write.
  grpc::ByteBuffer Encode(const Message& header) {
    if (encoder_.size() > 0) return encoder_.Finish(header);
    const grpc::Slice whole(header.SerializeAsString());
    return {&whole, 1};
  }

  // Waits for the call's status.
  absl::Status Finish(absl::Time deadline) {
    do {  // The status comes only after every message.
      rpc_->stream->Read(&rpc_->received, rpc_->read.Begin());
      RETURN_IF_ERROR(Await(rpc_->read, deadline));
    } while (rpc_->read.ok);
    rpc_->stream->Finish(&rpc_->status, rpc_->finish.Begin());
    return Await(rpc_->finish, deadline);
  }

  // The status of a call that ended while the caller expected more. It is never OK.
  absl::Status WhyItEnded(absl::Time deadline) {
    RETURN_IF_ERROR(Finish(deadline));
    absl::Status status = FromGrpc(rpc_->status, *rpc_->context);
    if (status.ok()) status = Unavailable("the call ended without an answer");
    if (absl::IsUnauthenticated(status)) {
      return Restate(status, absl::StatusCode::kPermissionDenied, status.message());
    }
    if (IsBrokenStream(status)) status = Restate(status, Unavailable.code, status.message());
    if (!cancelled_) destination_->NoteFailure(status);
    return status;
  }

  const std::unique_ptr<Destination> destination_;
  const std::string path_;
  std::atomic<bool> cancelled_ = false;
  std::unique_ptr<Rpc> rpc_ = std::make_unique<Rpc>();
  // The deadline of the latest write. The next write's deadline is no earlier.
  absl::Time last_deadline_ = absl::InfinitePast();
  absl::Time sent_at_ = absl::Now();

  // Borrowed slices share it, and whichever thread drops the last of them lowers `rpc_->loans`.
  std::shared_ptr<const void> loan_;
  FrameEncoder encoder_;
  FrameDecoder decoder_;
};

}  // namespace

std::unique_ptr<Call> StartGrpcCall(std::unique_ptr<Destination> destination,
                                    const std::string& method, std::optional<size_t> shard) {
  return std::make_unique<GrpcCall>(std::move(destination), method, shard);
}

absl::Status ExplainUnimplemented(const absl::Status& status, const std::string& address) {
  if (!absl::IsUnimplemented(status)) return status;
  return Annotate(status, "the server at ", address, " is not Stepwell, or is too old");
}

}  // namespace client
}  // namespace stepwell
