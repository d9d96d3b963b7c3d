#include "server/replica/scheduler.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <chrono>
#include <utility>

namespace stepwell::server {

Scheduler::Scheduler(bool manual) : manual_(manual) {}
Scheduler::~Scheduler() = default;

boost::asio::thread_pool& Scheduler::PoolOf(Lane lane) {
  constexpr std::array<size_t, 5> kThreads = {1, 2, 2, 4, 4};
  const auto index = static_cast<size_t>(lane);
  const absl::MutexLock lock(&mu_);
  if (!pools_[index]) pools_[index] = std::make_unique<boost::asio::thread_pool>(kThreads[index]);
  return *pools_[index];
}

class Alarm::Timer : public std::enable_shared_from_this<Timer> {
 public:
  using Clock = std::chrono::steady_clock;

  Timer(boost::asio::thread_pool& pool, bool yields, std::function<void()> work)
      : yields_(yields), work_(std::move(work)), timer_(pool) {}

  void RingBy(Clock::time_point time) {
    const absl::MutexLock lock(&mu_);
    if (stopped_ || time >= due_) return;
    due_ = time;
    if (idle_) Arm();
  }

  void Stop() {
    const absl::MutexLock lock(&mu_);
    stopped_ = true;
    timer_.cancel();
    mu_.Await(absl::Condition(&idle_));
  }

 private:
  void Arm() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    timer_.expires_at(due_);
    timer_.async_wait([self = shared_from_this()](boost::system::error_code) { self->Ring(); });
  }

  void Ring() {
    {
      const absl::MutexLock lock(&mu_);
      if (stopped_ || !idle_ || Clock::now() < due_) return;  // Another wait has replaced this one.
      due_ = Clock::time_point::max();
      idle_ = false;
    }
    // A snapshot can wait for a core, and a step cannot. On Linux, 0 is the calling thread alone.
    if (yields_)
      setpriority(PRIO_PROCESS, 0, std::min(getpriority(PRIO_PROCESS, getpid()) + 10, 19));
    work_();
    const absl::MutexLock lock(&mu_);
    idle_ = true;
    if (!stopped_ && due_ != Clock::time_point::max()) Arm();
  }

  const bool yields_;
  const std::function<void()> work_;
  absl::Mutex mu_;
  boost::asio::steady_timer timer_ ABSL_GUARDED_BY(mu_);
  Clock::time_point due_ ABSL_GUARDED_BY(mu_) = Clock::time_point::max();
  bool idle_ ABSL_GUARDED_BY(mu_) = true;
  bool stopped_ ABSL_GUARDED_BY(mu_) = false;
};

Alarm::Alarm(Scheduler& scheduler, Scheduler::Lane lane, std::function<void()> work) {
  if (scheduler.manual_) return;
  timer_ = std::make_shared<Timer>(scheduler.PoolOf(lane), lane == Scheduler::Lane::kSnapshots,
                                   std::move(work));
}

void Alarm::RingWithin(absl::Duration delay) {
  constexpr absl::Duration kNever = absl::Hours(24 * 365 * 100);  // The clock overflows later.
  if (!timer_ || delay >= kNever) return;
  timer_->RingBy(Timer::Clock::now() +
                 absl::ToChronoNanoseconds(std::max(delay, absl::ZeroDuration())));
}

void Alarm::Stop() {
  if (timer_) timer_->Stop();
}

}  // namespace stepwell::server
