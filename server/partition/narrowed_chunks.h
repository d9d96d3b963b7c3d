#pragma once

#include <cstddef>
#include <map>
#include <utility>

#include "absl/base/call_once.h"
#include "absl/synchronization/mutex.h"
#include "server/partition/workspace.h"
#include "tensor/buffer.h"
#include "tensor/dtype.h"

namespace stepwell::server {

// The parameters of one step in a 16-bit type, each chunk converted once for all the clients that
// are being sent that step. Thread-safe.
class NarrowedChunks {
 public:
  explicit NarrowedChunks(Workspace& workspace) : workspace_(workspace) {}

  // `values`, which are the model's chunk of that `number`, as `dtype`. Null if there is no memory
  // to spare. Blocks while another thread converts the same.
  BufferRef Get(size_t number, const Buffer& values, DType dtype) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Narrowed {
    absl::once_flag made;
    BufferRef buffer;
  };

  Workspace& workspace_;
  absl::Mutex mu_;
  std::map<std::pair<size_t, DType>, Narrowed> chunks_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
