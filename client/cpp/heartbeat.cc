#include "client/cpp/heartbeat.h"

#include "absl/time/clock.h"

namespace stepwell {
inline namespace client {
namespace {

constexpr absl::Duration kPauseAfterFailure = absl::Milliseconds(250);
// The server answers within ten seconds, unless it has frozen.
constexpr absl::Duration kLongestWait = absl::Seconds(30);

}  // namespace

Heartbeat::Heartbeat(const Connection& connection, const v1::Session& session)
    : connection_(connection), session_(session) {}

Heartbeat::~Heartbeat() {
  {
    const absl::MutexLock lock(&mutex_);
    stopped_ = true;
    if (in_flight_) in_flight_->Cancel();
  }
  thread_.join();
}

void Heartbeat::Run() {
  v1::HeartbeatRequest request;
  *request.mutable_session() = session_;
  request.set_hold(true);
  for (absl::Duration pause;;) {
    Call* call = nullptr;
    {
      const absl::MutexLock lock(&mutex_);
      in_flight_.reset();
      if (mutex_.AwaitWithTimeout(absl::Condition(&stopped_), pause)) return;
      in_flight_ = connection_.Start("Heartbeat");
      call = in_flight_.get();
    }
    v1::HeartbeatResponse response;
    const absl::Status status = Conclude(*call, request, response, absl::Now() + kLongestWait);
    if (response.ended() || absl::IsNotFound(status)) return;
    pause = status.ok() ? absl::ZeroDuration() : kPauseAfterFailure;
  }
}

}  // namespace client
}  // namespace stepwell
