#include "server/partition/narrowed_chunks.h"

#include "tensor/casts.h"

namespace stepwell::server {

BufferRef NarrowedChunks::Get(size_t number, const Buffer& values, DType dtype) {
  absl::ReleasableMutexLock lock(&mu_);
  Narrowed& narrowed = chunks_[{number, dtype}];
  lock.Release();
  absl::call_once(narrowed.made, [&] {
    const size_t bytes = values.as<float>().size() * ElementBytes(dtype);
    MemoryBudget::Reservation cost(workspace_.budget);
    if (!cost.TryGrowIntoSpare(bytes)) return;
    narrowed.buffer = workspace_.device.Allocate(bytes, {kNetworkStep, "update"});
    narrowed.buffer->Retire(std::move(cost));
    EncodeFloats(values.as<float>(), dtype, narrowed.buffer->bytes());
  });
  return narrowed.buffer;
}

}  // namespace stepwell::server
