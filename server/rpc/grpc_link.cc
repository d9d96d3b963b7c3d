#include "server/rpc/grpc_link.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/support/async_unary_call.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <ranges>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "base/errors.h"
#include "proto/channel.h"
#include "proto/grpc_status.h"
#include "stepwell/peer/peer.grpc.pb.h"

namespace stepwell::server {
namespace {

using Clock = std::chrono::system_clock;

constexpr std::chrono::milliseconds kPollTime(100);

// Unary calls to several servers at once, driven by the calling thread.
template <typename Request, typename Response>
class Fan {
 public:
  using Reader = std::unique_ptr<grpc::ClientAsyncResponseReader<Response>>;
  using StubMethod = Reader (peer::Peer::Stub::*)(grpc::ClientContext*, const Request&,
                                                  grpc::CompletionQueue*);

  explicit Fan(StubMethod method) : method_(method) {}
  Fan(const Fan&) = delete;
  Fan& operator=(const Fan&) = delete;

  ~Fan() {
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  void Start(const Channel& channel, const Request& request, Clock::time_point deadline) {
    Call& call = calls_.emplace_back();
    call.context.set_deadline(deadline);
    channel.Sign(call.context);
    peer::Peer::Stub stub(channel.get());
    call.reader = (stub.*method_)(&call.context, request, &queue_);
    call.reader->Finish(&call.response, &call.status, &call);
  }

  // Returns the answers in the order that the calls were started. Cancels the calls that are still
  // open once `worth_waiting` returns false.
  std::vector<absl::StatusOr<Response>> Finish(absl::FunctionRef<bool()> worth_waiting) {
    for (size_t pending = calls_.size(); pending > 0;) {
      void* tag = nullptr;
      bool ok = false;
      if (queue_.AsyncNext(&tag, &ok, Clock::now() + kPollTime) == queue_.GOT_EVENT) {
        --pending;
      } else if (!worth_waiting()) {
        for (Call& call : calls_) call.context.TryCancel();
      }
    }
    std::vector<absl::StatusOr<Response>> answers;
    for (Call& call : calls_) {
      if (call.status.ok()) {
        answers.emplace_back(std::move(call.response));
      } else {
        answers.emplace_back(ExplainPeerFailure(FromGrpc(call.status, call.context)));
      }
    }
    return answers;
  }

 private:
  struct Call {
    grpc::ClientContext context;
    Reader reader;
    Response response;
    grpc::Status status;
  };

  const StubMethod method_;
  grpc::CompletionQueue queue_;
  std::deque<Call> calls_;
};

class GrpcLink final : public PeerLink {
 public:
  GrpcLink(const ModelOptions& options, const Credentials& credentials)
      : options_(options), own_(options.shard) {
    for (const std::string& address : options.cluster) {
      channels_.emplace_back(address, credentials);
      greeting_channels_.emplace_back(address, credentials);
    }
  }

  std::vector<absl::StatusOr<peer::Greeting>> Greet(const peer::GreetRequest& request,
                                                    absl::Duration patience) override {
    Fan<peer::GreetRequest, peer::Greeting> fan(&peer::Peer::Stub::AsyncGreet);
    for (size_t shard = 0; shard < channels_.size(); ++shard) {
      if (shard == own_) continue;
      if (HasMoved(shard)) {
        channels_[shard].MoveTo(options_.AddressOf(shard));
        greeting_channels_[shard].MoveTo(options_.AddressOf(shard));
      }
      fan.Start(greeting_channels_[shard], request, absl::ToChronoTime(absl::Now() + patience));
    }
    std::vector<absl::StatusOr<peer::Greeting>> greetings = fan.Finish([&] {
      return std::ranges::none_of(std::views::iota(size_t{0}, channels_.size()),
                                  [&](size_t shard) { return HasMoved(shard); });
    });
    greetings.emplace(greetings.begin() + own_, Unavailable("it is this server"));
    for (size_t shard = 0; shard < channels_.size(); ++shard) {
      if (shard == own_ || LeadsTo(shard, greetings[shard])) continue;
      if (options_.copies != nullptr) options_.copies->Doubt(shard);
      channels_[shard].LookUpAgain();
      greeting_channels_[shard].LookUpAgain();
    }
    return greetings;
  }

  std::vector<absl::StatusOr<peer::Response>> Send(
      std::span<const peer::Request> requests, absl::FunctionRef<void()> meanwhile,
      absl::FunctionRef<bool()> worth_waiting) override {
    Fan<peer::Request, peer::Response> fan(&peer::Peer::Stub::AsyncHandle);
    for (size_t index = 0; index < requests.size(); ++index) {
      fan.Start(channels_[index + 1], requests[index], Clock::time_point::max());
    }
    meanwhile();
    return fan.Finish(worth_waiting);
  }

 private:
  bool HasMoved(size_t shard) const {
    return options_.copies != nullptr && shard != own_ &&
           options_.AddressOf(shard) != greeting_channels_[shard].address();
  }

  // Whether the address in use still leads to `shard`. A greeting that timed out counts as no,
  // because gRPC would take far longer to give up the connection.
  bool LeadsTo(size_t shard, const absl::StatusOr<peer::Greeting>& greeting) const {
    return greeting.ok() && greeting->shard() == shard &&
           std::cmp_less(shard, greeting->addresses_size()) &&
           greeting->addresses(static_cast<int>(shard)) == options_.cluster[shard];
  }

  const ModelOptions& options_;
  const uint32_t own_;
  // By shard. Greetings have connections of their own, or they would queue behind large requests.
  std::deque<Channel> channels_;
  std::deque<Channel> greeting_channels_;
};

}  // namespace

absl::Status ExplainPeerFailure(const absl::Status& status) {
  if (absl::IsDeadlineExceeded(status) || absl::IsCancelled(status)) {
    return Unavailable("it does not answer");
  }
  if (absl::IsUnimplemented(status))
    return Unavailable("the server there was started without --cluster or --arbiter");
  if (absl::IsUnavailable(status) && absl::StrContains(status.message(), "failed to connect")) {
    const bool handshake = absl::StrContains(status.message(), "andshake") ||
                           absl::StrContains(status.message(), "certificate");
    return Unavailable(handshake ? "TLS with it failed; check the certificates and --tls-peer-ca"
                                 : "it is down");
  }
  if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status)) {
    return Unavailable(
        "it does not take this server for a peer; give every server the same peer token, ",
        "or without tokens a certificate that names its host in --cluster or --advertise");
  }
  if (absl::IsUnknown(status) || absl::IsInternal(status)) return Unavailable(status.message());
  return status;
}

std::unique_ptr<PeerLink> NewGrpcLink(const ModelOptions& options, const Credentials& credentials) {
  return std::make_unique<GrpcLink>(options, credentials);
}

}  // namespace stepwell::server
