// What a Device tells the memory log. docs/memory-log.md says what each event means.

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "tensor/dtype.h"

namespace stepwell {

class Buffer;

// TensorFlow's step ids for work outside a step.
inline constexpr int64_t kNetworkStep = -4;
inline constexpr int64_t kUnknownStep = -6;

// Who allocates, outputs or retires a buffer. The texts need last only for the call.
struct Origin {
  int64_t step_id = kUnknownStep;
  std::string_view operation = "Unknown";
  std::string_view tensor;  // Its name, if the buffer is part of one.
  // Makes the buffer a tensor of this type, and not raw memory. Only raw memory can be retired.
  std::optional<DType> dtype;
};

// Hears of a device's buffers. Called on any thread, often under a model's lock, so it must not
// wait for anything.
class MemoryObserver {
 public:
  // What the observer keeps with a buffer, from its allocation until it is freed.
  class Trace {
   public:
    // The buffer is about to be freed.
    virtual ~Trace() = default;
    // Its owner has let go, and readers have not.
    virtual void Retired(const Origin& origin) = 0;
    virtual int64_t allocation_id() const = 0;
  };

  virtual ~MemoryObserver() = default;

  // While this is false, a device reports only the frees of buffers whose allocation it has
  // reported.
  bool listening() const { return listening_.load(std::memory_order_relaxed); }

  // Returns an id above zero that no other step has.
  virtual int64_t BeginStep(std::string_view handle) = 0;
  virtual std::unique_ptr<Trace> Allocated(const Buffer& buffer, const Origin& origin) = 0;
  // `buffer` has become output `index` of `origin`, which has a dtype.
  virtual void Output(const Buffer& buffer, const Origin& origin, int index) = 0;

 protected:
  void SetListening(bool listening) { listening_.store(listening, std::memory_order_relaxed); }

 private:
  std::atomic<bool> listening_ = false;
};

}  // namespace stepwell
