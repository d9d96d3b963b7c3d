#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "tensor/memory_budget.h"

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
  BufferRef Allocate(size_t bytes);

  // A new buffer on this device with the contents of `source`.
  BufferRef Copy(const Buffer& source);

 private:
  friend class Buffer;
  virtual std::byte* Acquire(size_t bytes) = 0;
  virtual void Release(std::byte* data, size_t bytes) = 0;
};

// The memory of one chunk.
class Buffer {
 public:
  Buffer(Device& device, size_t bytes) : device_(device), bytes_(device.Acquire(bytes), bytes) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { device_.Release(bytes_.data(), bytes_.size()); }

  Device& device() const { return device_; }
  size_t size() const { return bytes_.size(); }
  std::span<std::byte> bytes() const { return bytes_; }

  template <typename T>
  std::span<T> as() const {
    return {reinterpret_cast<T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }

  // For an owner that lets go while readers still pin the buffer: `cost` is held until they do too.
  void Retire(MemoryBudget::Reservation cost) { cost_ = std::move(cost); }

 private:
  Device& device_;
  const std::span<std::byte> bytes_;
  MemoryBudget::Reservation cost_;
};

}  // namespace stepwell
