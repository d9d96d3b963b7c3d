#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "server/replica/observer.h"
#include "server/replica/reading.h"

namespace stepwell::server {

// Where the frames of an update go.
class FrameSink {
 public:
  virtual ~FrameSink() = default;

  // The most data that one frame takes. It is enough for any chunk.
  virtual size_t capacity() const = 0;

  // Both append to the next frame's data. Add takes `bytes`, which `owner` keeps alive. Extend
  // returns space for the caller to fill.
  virtual void Add(std::span<const std::byte> bytes, const BufferRef& owner) = 0;
  virtual std::span<std::byte> Extend(size_t size) = 0;

  // Sends `frame` with that data, and blocks until there is room for another.
  virtual absl::Status Send(v1::Update& frame) = 0;
};

// Cuts `reading` into the frames of an update, and tells `observer` the bytes of values in each.
absl::Status WriteUpdate(Reading reading, const v1::Encoding& encoding, FrameSink& sink,
                         Observer& observer);

}  // namespace stepwell::server
