#include "server/partition/compute_pool.h"

#include <algorithm>
#include <atomic>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

#include "absl/synchronization/blocking_counter.h"

namespace stepwell::server {
namespace {

// Waking a thread takes about as long as stepping this many elements.
constexpr uint64_t kElementsPerHelper = uint64_t{1} << 17;

// A helper may start after the others have finished, so it shares ownership of the job. By then
// `work` dangles, but there is no index left to call it with.
struct Job {
  Job(size_t count, absl::FunctionRef<void(size_t)> work)
      : count(count), work(work), unfinished(static_cast<int>(count)) {}

  void Run() {
    for (size_t index = next++; index < count; index = next++) {
      work(index);
      unfinished.DecrementCount();
    }
  }

  const size_t count;
  const absl::FunctionRef<void(size_t)> work;
  std::atomic<size_t> next = 0;
  absl::BlockingCounter unfinished;
};

}  // namespace

ComputePool::ComputePool(int threads)
    : helpers_(std::max(threads, 1) - 1),
      pool_(std::make_unique<boost::asio::thread_pool>(helpers_)) {}

ComputePool::~ComputePool() { pool_->join(); }

void ComputePool::ForEach(size_t count, uint64_t elements, absl::FunctionRef<void(size_t)> work) {
  const size_t helpers = std::min<uint64_t>({helpers_, count / 2, elements / kElementsPerHelper});
  if (helpers == 0) {
    for (size_t index = 0; index < count; ++index) work(index);
    return;
  }
  const auto job = std::make_shared<Job>(count, work);
  for (size_t i = 0; i < helpers; ++i) boost::asio::post(*pool_, [job] { job->Run(); });
  job->Run();
  job->unfinished.Wait();
}

}  // namespace stepwell::server
