#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"

namespace boost::asio {
class thread_pool;
}  // namespace boost::asio

namespace stepwell::server {

// The threads that work on chunks, shared by all models. Thread-safe.
class ComputePool {
 public:
  // `threads` counts the caller of ForEach, so the pool itself has one fewer.
  explicit ComputePool(int threads);
  ~ComputePool();

  size_t threads() const { return helpers_ + 1; }

  // Calls `work` for each index below `count`, in any order, and returns when all are done. The
  // caller takes part; it works alone if the `elements` in all are too few to repay a hand-off.
  void ForEach(size_t count, uint64_t elements, absl::FunctionRef<void(size_t)> work);

 private:
  const size_t helpers_;
  std::unique_ptr<boost::asio::thread_pool> pool_;
};

}  // namespace stepwell::server
