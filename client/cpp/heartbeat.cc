#include "client/cpp/heartbeat.h"

#include "absl/time/clock.h"

namespace stepwell {
inline namespace client {
namespace {

constexpr int kBeatsPerLease = 4;

}  // namespace

Heartbeat::Heartbeat(const Connection& connection, const v1::Session& session, absl::Duration lease)
    : connection_(connection), session_(session), lease_(lease) {}

Heartbeat::~Heartbeat() {
  {
    const absl::MutexLock lock(&mutex_);
    stopped_ = true;
    if (in_flight_) in_flight_->Cancel();
  }
  thread_.join();
}

void Heartbeat::Run() {
  for (absl::Time last = absl::Now();;) {
    Call* call = nullptr;
    {
      const absl::MutexLock lock(&mutex_);
      in_flight_.reset();
      if (mutex_.AwaitWithDeadline(absl::Condition(&stopped_), last + lease_ / kBeatsPerLease))
        return;
      in_flight_ = connection_.Start("Heartbeat");
      call = in_flight_.get();
    }
    last = absl::Now();
    Beat(*call);
  }
}

void Heartbeat::Beat(Call& call) const {
  const absl::Time deadline = absl::Now() + lease_;
  v1::HeartbeatRequest request;
  *request.mutable_session() = session_;
  v1::HeartbeatResponse response;
  Conclude(call, request, response, deadline).IgnoreError();
}

}  // namespace client
}  // namespace stepwell
