#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/replica/observer.h"
#include "server/telemetry/activity.h"

namespace stepwell::server {

// Counts and times what the server does. It keeps plain numbers, which become series only in a
// scrape, so that a step pays for one lock and some sums. Thread-safe.
class Metrics final : public Observer {
 public:
  // What is counted for the server as a whole.
  struct Totals {
    std::map<std::string, uint64_t> refusals;  // By reason. Every reason is there from the start.
    Timings snapshots;                         // Those that succeeded.
    uint64_t failed_snapshots = 0;
    uint64_t received_bytes = 0;
    uint64_t sent_bytes = 0;
  };

  Metrics();

  void OnLoaded(const std::string& model, uint64_t generation, const v1::Outcome* last) override;
  void OnStep(const std::string& model, const StepReport& report) override;
  void OnRoundDropped(const std::string& model) override;
  void OnPushTurnedAway(const std::string& model) override;
  void OnSnapshot(const absl::Status& result, absl::Duration elapsed) override;
  void OnModelDeleted(const std::string& model) override;
  void OnPushRefused(absl::StatusCode reason) override;
  void OnReceived(uint64_t bytes) override { received_bytes_ += bytes; }
  void OnSent(uint64_t bytes) override { sent_bytes_ += bytes; }

  // These return copies, so that no step waits while a page is made of them.
  Totals totals() const;
  Activity ActivityOf(const std::string& model) const;

 private:
  std::atomic<uint64_t> received_bytes_ = 0;
  std::atomic<uint64_t> sent_bytes_ = 0;

  mutable absl::Mutex mutex_;
  Totals totals_ ABSL_GUARDED_BY(mutex_);  // Without the two counts of bytes.
  absl::flat_hash_map<std::string, Activity> models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stepwell::server
