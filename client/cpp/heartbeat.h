#pragma once

#include <memory>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/connection.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// Shows the server that a worker is alive while it computes, from a thread of its own. It reports
// no errors, since the worker's next call meets them too.
class Heartbeat {
 public:
  // `connection` must outlive it.
  Heartbeat(const Connection& connection, const v1::Session& session);
  // Does not wait for the server.
  ~Heartbeat();

 private:
  void Run();

  const Connection& connection_;
  const v1::Session session_;

  absl::Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::unique_ptr<Call> in_flight_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_{[this] { Run(); }};
};

}  // namespace client
}  // namespace stepwell
