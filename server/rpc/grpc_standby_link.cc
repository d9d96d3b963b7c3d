#include "server/rpc/grpc_standby_link.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <set>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/channel.h"
#include "proto/grpc_status.h"
#include "server/rpc/grpc_link.h"
#include "stepwell/peer/standby.grpc.pb.h"

namespace stepwell::server {
namespace {

class GrpcStandbyLink final : public StandbyLink {
 public:
  GrpcStandbyLink(const std::string& address, uint32_t shard, const Credentials& credentials)
      : shard_(shard), bulk_(address, credentials), prompt_(address, credentials) {}

  std::unique_ptr<Shipment> Begin() override {
    return std::make_unique<Call>(*this, bulk_, absl::InfiniteDuration());
  }

  absl::StatusOr<peer::Answer> Ask(const peer::Parcel& parcel, absl::Duration patience) override {
    Call call(*this, prompt_, patience);
    return call.Finish(parcel);
  }

  void Cancel() override {
    const absl::MutexLock lock(&mu_);
    cancelled_ = true;
    for (grpc::ClientContext* call : calls_) call->TryCancel();
  }

 private:
  class Call final : public Shipment {
   public:
    Call(GrpcStandbyLink& link, const Channel& channel, absl::Duration patience) : link_(link) {
      if (patience != absl::InfiniteDuration()) {
        context_.set_deadline(absl::ToChronoTime(absl::Now() + patience));
      }
      channel.Sign(context_);
      context_.AddMetadata(kShardHeader, std::to_string(link.shard_));
      context_.set_initial_metadata_corked(true);
      writer_ = peer::Standby::NewStub(channel.get())->Ship(&context_, &answer_);
      const absl::MutexLock lock(&link_.mu_);
      link_.calls_.insert(&context_);
      if (link_.cancelled_) context_.TryCancel();
    }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

    ~Call() override {
      const absl::MutexLock lock(&link_.mu_);
      link_.calls_.erase(&context_);
      if (writer_) context_.TryCancel();
    }

    absl::Status Add(const peer::Parcel& parcel) override {
      if (writer_ && writer_->Write(parcel)) return absl::OkStatus();
      RETURN_IF_ERROR(End().status());
      return Unavailable("it answered a shipment before its end");
    }

    absl::StatusOr<peer::Answer> Finish(const peer::Parcel& last) override {
      if (writer_) writer_->WriteLast(last, {});
      return End();
    }

   private:
    absl::StatusOr<peer::Answer> End() {
      if (!writer_) return Unavailable("the shipment has ended");
      const grpc::Status status = std::exchange(writer_, nullptr)->Finish();
      if (!status.ok()) return ExplainPeerFailure(FromGrpc(status, context_));
      return std::move(answer_);
    }

    GrpcStandbyLink& link_;
    grpc::ClientContext context_;
    peer::Answer answer_;
    std::unique_ptr<grpc::ClientWriter<peer::Parcel>> writer_;  // Null once it has ended.
  };

  const uint32_t shard_;
  // Pings have a connection of their own, or they would queue behind large shipments.
  Channel bulk_;
  Channel prompt_;
  absl::Mutex mu_;
  std::set<grpc::ClientContext*> calls_ ABSL_GUARDED_BY(mu_);
  bool cancelled_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace

Dial DialOverGrpc(uint32_t shard, Credentials credentials) {
  return [shard, credentials = std::move(credentials)](const std::string& address) {
    return std::make_unique<GrpcStandbyLink>(address, shard, credentials);
  };
}

}  // namespace stepwell::server
