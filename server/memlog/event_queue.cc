#include "server/memlog/event_queue.h"

#include <utility>

namespace stepwell::server {

size_t MemoryEventQueue::Weigh(const formats::MemoryEvent& event) {
  constexpr size_t kObjectBytes = 448;  // The messages and strings of an event with a tensor.
  return kObjectBytes + event.ByteSizeLong();
}

void MemoryEventQueue::Push(const MemoryEventRef& event, size_t weight) {
  const absl::MutexLock lock(&mu_);
  // After one drop even an event that fits is dropped, so that the count marks a single gap.
  if (dropped_ > 0 || weight_ + weight > capacity_) {
    ++dropped_;
    last_drop_micros_ = event->time_micros();
    return;
  }
  events_.push_back(event);
  weight_ += weight;
}

std::vector<MemoryEventRef> MemoryEventQueue::Take(absl::Duration patience) {
  const absl::MutexLock lock(&mu_);
  mu_.AwaitWithTimeout(absl::Condition(this, &MemoryEventQueue::Filling), patience);
  if (dropped_ > 0) {
    auto gap = std::make_shared<formats::MemoryEvent>();
    gap->set_dropped(std::exchange(dropped_, 0));
    gap->set_time_micros(last_drop_micros_);
    events_.push_back(std::move(gap));
  }
  weight_ = 0;
  return std::exchange(events_, {});
}

}  // namespace stepwell::server
