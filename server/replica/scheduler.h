#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace boost::asio {
class thread_pool;
}  // namespace boost::asio

namespace stepwell::server {

// The threads that do what no call is waiting for. Thread-safe; outlives its alarms.
class Scheduler {
 public:
  // Each has threads of its own, so that slow work in one holds up none in another.
  enum class Lane : uint8_t { kWatch, kPrompt, kRecovery, kSnapshots, kLogs };

  // If it is `manual`, no alarm ever rings.
  explicit Scheduler(bool manual);
  ~Scheduler();

 private:
  friend class Alarm;
  boost::asio::thread_pool& PoolOf(Lane lane);

  const bool manual_;
  absl::Mutex mu_;
  std::array<std::unique_ptr<boost::asio::thread_pool>, 5> pools_ ABSL_GUARDED_BY(mu_);
};

// Work that runs when its time has come, never twice at once. Thread-safe.
class Alarm {
 public:
  Alarm(Scheduler& scheduler, Scheduler::Lane lane, std::function<void()> work);
  Alarm(const Alarm&) = delete;
  Alarm& operator=(const Alarm&) = delete;
  ~Alarm() { Stop(); }

  // Has the work start no later than `delay` from now, which may be infinite. Does not block.
  void RingWithin(absl::Duration delay);
  // Stops the alarm for good. It waits for any work that is under way, so the work itself must not
  // call it.
  void Stop();

 private:
  class Timer;
  std::shared_ptr<Timer> timer_;  // Null if the scheduler is manual.
};

}  // namespace stepwell::server
