#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"

namespace stepwell::server {

// A thread that does `work` at once, and again after each `pause`. Destruction waits for the turn
// that is under way.
class Ticker {
 public:
  enum Priority : uint8_t { kPrompt, kYielding };

  Ticker(absl::Duration pause, Priority priority, std::function<void()> work)
      : thread_([this, pause, priority, work = std::move(work)] {
          if (priority == kYielding) {  // On Linux this is for the calling thread alone.
            setpriority(PRIO_PROCESS, 0, std::min(getpriority(PRIO_PROCESS, 0) + 10, 19));
          }
          do {
            work();
          } while (!stopping_.WaitForNotificationWithTimeout(pause));
        }) {}
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;

  ~Ticker() {
    stopping_.Notify();
    thread_.join();
  }

 private:
  absl::Notification stopping_;
  std::thread thread_;
};

}  // namespace stepwell::server
