#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {

// One end of the memory that carries a Step stream's data on one host. SharedMemory in
// service.proto has the rules. The other process can write to any of it at any time, so copy before
// checking. Not thread-safe.
class SharedRing {
 public:
  // For a server: new memory, which is sealed so that nobody can shrink it and fault a reader.
  static absl::StatusOr<std::unique_ptr<SharedRing>> Create(uint32_t slots, uint64_t slot_bytes);

  // For a client. Fails if the server is on another host, in another container, or another user's.
  static absl::StatusOr<std::unique_ptr<SharedRing>> Attach(const v1::SharedMemory& offer);

  SharedRing(const SharedRing&) = delete;
  SharedRing& operator=(const SharedRing&) = delete;
  ~SharedRing();

  const v1::SharedMemory& offer() const { return offer_; }

  // The data of a frame that was received. InvalidArgument if it is not within one slot.
  absl::StatusOr<std::span<const std::byte>> Find(const v1::SharedData& data) const;

  // Sending. Every slot is free at the start of a push or an update.
  void Restart() { sent_ = released_ = 0; }
  bool full() const { return sent_ >= released_ + offer_.slots(); }
  void NoteReleased() { ++released_; }
  // Where the next frame's data goes, unless the ring is full.
  std::span<std::byte> next_slot() const { return Slot(sent_ % offer_.slots()); }
  // Says that the first `size` bytes of that slot have been filled, and describes them.
  v1::SharedData Send(size_t size);

 private:
  SharedRing(v1::SharedMemory offer, int descriptor);

  absl::Status Map();
  std::span<std::byte> Slot(size_t index) const;

  const v1::SharedMemory offer_;
  const int descriptor_;
  std::span<std::byte> memory_;
  uint64_t sent_ = 0;
  uint64_t released_ = 0;
};

}  // namespace stepwell
