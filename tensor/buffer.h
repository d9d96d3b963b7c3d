#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "tensor/memory_budget.h"
#include "tensor/memory_observer.h"

namespace stepwell {

class Buffer;

// Sharing a buffer pins its contents: a holder may write only while it is the sole one.
using BufferRef = std::shared_ptr<Buffer>;

// A place where tensors live. Thread-safe; outlives its buffers.
class Device {
 public:
  virtual ~Device() = default;

  // Uninitialized memory, aligned to 64 bytes. Callers keep within a MemoryBudget, so running out
  // here is as fatal as it is for `new`.
  BufferRef Allocate(size_t bytes, const Origin& origin = {});

  // A new buffer on this device with the contents of `source`. Both are left at rest.
  BufferRef Copy(const Buffer& source, const Origin& origin = {});

  // Says that `buffer`, which is this device's, will not be touched for a while. A device that is
  // not main memory then evicts it from the process's memory.
  virtual void Rest(const Buffer& /*buffer*/) {}

  // Call it before the first allocation. `observer` may be null, and must outlive the device.
  void SetObserver(MemoryObserver* observer) { observer_ = observer; }
  // Null unless there is one and it is listening.
  MemoryObserver* observer() const {
    return observer_ != nullptr && observer_->listening() ? observer_ : nullptr;
  }

 private:
  friend class Buffer;
  virtual std::byte* Acquire(size_t bytes) = 0;
  virtual void Release(std::byte* data, size_t bytes) = 0;

  MemoryObserver* observer_ = nullptr;
};

// The memory of one chunk.
class Buffer {
 public:
  Buffer(Device& device, size_t bytes, const Origin& origin = {})
      : device_(device), bytes_(device.Acquire(bytes), bytes) {
    if (MemoryObserver* observer = device.observer()) trace_ = observer->Allocated(*this, origin);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    trace_.reset();  // First, or the log could show the address in use twice.
    device_.Release(bytes_.data(), bytes_.size());
  }

  Device& device() const { return device_; }
  size_t size() const { return bytes_.size(); }
  std::span<std::byte> bytes() const { return bytes_; }

  template <typename T>
  std::span<T> as() const {
    return {reinterpret_cast<T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }

  // Its number in the memory log, or 0 if nobody was listening when it was allocated.
  int64_t allocation_id() const { return trace_ ? trace_->allocation_id() : 0; }

  // Called by an owner that drops the buffer while readers still pin it. The buffer keeps `cost`
  // reserved until the last reader drops it.
  void Retire(MemoryBudget::Reservation cost, const Origin& origin = {}) {
    cost_ = std::move(cost);
    if (trace_) trace_->Retired(origin);
  }

 private:
  Device& device_;
  const std::span<std::byte> bytes_;
  MemoryBudget::Reservation cost_;
  std::unique_ptr<MemoryObserver::Trace> trace_;
};

}  // namespace stepwell
