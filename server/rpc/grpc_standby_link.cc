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
    absl::ReleasableMutexLock lock(&mu_);
    std::unique_ptr<Call> call = std::move(idle_);
    lock.Release();
    if (!call) call = std::make_unique<Call>(*this, bulk_, absl::InfiniteDuration());
    return std::make_unique<BulkShipment>(*this, std::move(call));
  }

  absl::StatusOr<peer::Answer> Ask(const peer::Parcel& parcel, absl::Duration patience) override {
    DropIdleCall();
    return Call(*this, prompt_, patience).Finish(parcel);
  }

  void Cancel() override {
    const absl::MutexLock lock(&mu_);
    cancelled_ = true;
    for (grpc::ClientContext* call : calls_) call->TryCancel();
  }

 private:
  // One stream, which takes shipments in turn until one fails.
  class Call {
   public:
    Call(GrpcStandbyLink& link, const Channel& channel, absl::Duration patience) : link_(link) {
      if (patience != absl::InfiniteDuration()) {
        context_.set_deadline(absl::ToChronoTime(absl::Now() + patience));
      }
      channel.Sign(context_);
      context_.AddMetadata(kShardHeader, std::to_string(link.shard_));
      context_.set_initial_metadata_corked(true);
      stream_ = peer::Standby::NewStub(channel.get())->Ship(&context_);
      const absl::MutexLock lock(&link_.mu_);
      link_.calls_.insert(&context_);
      if (link_.cancelled_) context_.TryCancel();
    }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

    ~Call() {
      const absl::MutexLock lock(&link_.mu_);
      link_.calls_.erase(&context_);
      if (stream_) context_.TryCancel();
    }

    absl::Status Add(const peer::Parcel& parcel) {
      return stream_ && stream_->Write(parcel) ? absl::OkStatus() : Failure();
    }

    absl::StatusOr<peer::Answer> Finish(peer::Parcel last) {
      last.set_last(true);
      RETURN_IF_ERROR(Add(last));
      peer::Answer answer;
      if (!stream_->Read(&answer)) return Failure();
      return answer;
    }

   private:
    absl::Status Failure() {
      const grpc::Status status =
          stream_ ? std::exchange(stream_, nullptr)->Finish() : grpc::Status::OK;
      if (status.ok()) return Unavailable("the shipment has ended");
      return ExplainPeerFailure(FromGrpc(status, context_));
    }

    GrpcStandbyLink& link_;
    grpc::ClientContext context_;
    // Null once it has ended.
    std::unique_ptr<grpc::ClientReaderWriter<peer::Parcel, peer::Answer>> stream_;
  };

  // Leaves its call for the next shipment, since starting one takes longer than a small step does.
  class BulkShipment final : public Shipment {
   public:
    BulkShipment(GrpcStandbyLink& link, std::unique_ptr<Call> call)
        : link_(link), call_(std::move(call)) {}

    absl::Status Add(const peer::Parcel& parcel) override { return call_->Add(parcel); }

    absl::StatusOr<peer::Answer> Finish(const peer::Parcel& last) override {
      ASSIGN_OR_RETURN(peer::Answer answer, call_->Finish(last));
      const absl::MutexLock lock(&link_.mu_);
      link_.idle_.swap(call_);
      link_.idle_since_ = absl::Now();
      return answer;
    }

   private:
    GrpcStandbyLink& link_;
    std::unique_ptr<Call> call_;
  };

  // Closes the idle call after a second, since an unused call could break unnoticed. Each ping
  // calls this.
  void DropIdleCall() ABSL_LOCKS_EXCLUDED(mu_) {
    std::unique_ptr<Call> idle;
    const absl::MutexLock lock(&mu_);
    if (absl::Now() > idle_since_ + absl::Seconds(1)) idle.swap(idle_);
  }

  const uint32_t shard_;
  // Pings have a connection of their own, or they would queue behind large shipments.
  Channel bulk_;
  Channel prompt_;
  absl::Mutex mu_;
  std::set<grpc::ClientContext*> calls_ ABSL_GUARDED_BY(mu_);
  bool cancelled_ ABSL_GUARDED_BY(mu_) = false;
  absl::Time idle_since_ ABSL_GUARDED_BY(mu_);
  // Declared last, since its destructor uses the other members.
  std::unique_ptr<Call> idle_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

Dial DialOverGrpc(uint32_t shard, Credentials credentials) {
  return [shard, credentials = std::move(credentials)](const std::string& address) {
    return std::make_unique<GrpcStandbyLink>(address, shard, credentials);
  };
}

}  // namespace stepwell::server
