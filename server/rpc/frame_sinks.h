// The two ways in which an update's data reaches a client.

#pragma once

#include <algorithm>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/frame_codec.h"
#include "proto/shared_ring.h"
#include "server/rpc/frame_stream.h"
#include "server/rpc/update_writer.h"

namespace stepwell::server {

// Puts the data in gRPC's messages. Chunks are lent to gRPC, and stay pinned until it has sent
// them.
class InlineSink final : public FrameSink {
 public:
  explicit InlineSink(FrameStream& stream) : stream_(stream) {}

  size_t capacity() const override { return stream_.frame_bytes(); }
  void Add(std::span<const std::byte> bytes, const BufferRef& owner) override {
    encoder_.Borrow(bytes, owner);
  }
  std::span<std::byte> Extend(size_t size) override { return encoder_.Extend(size); }
  absl::Status Send(v1::Update& frame) override {
    return stream_.WriteFrame(encoder_.Finish(frame));
  }

 private:
  FrameStream& stream_;
  FrameEncoder encoder_;
};

// Puts the data in shared memory. The client releases each slot by sending a `Request`.
template <typename Request>
class SharedSink final : public FrameSink {
 public:
  SharedSink(FrameStream& stream, SharedRing& ring) : stream_(stream), ring_(ring) {
    ring.Restart();
  }

  size_t capacity() const override { return ring_.next_slot().size(); }

  void Add(std::span<const std::byte> bytes, const BufferRef& /*owner*/) override {
    CopyBlock(bytes, Extend(bytes.size()).data());
  }

  std::span<std::byte> Extend(size_t size) override {
    return ring_.next_slot().subspan(std::exchange(filled_, filled_ + size), size);
  }

  absl::Status Send(v1::Update& frame) override {
    *frame.mutable_shared() = ring_.Send(std::exchange(filled_, 0));
    RETURN_IF_ERROR(stream_.Write(frame));
    while (!frame.last() && ring_.full()) {
      Request answer;
      ASSIGN_OR_RETURN(const bool more, stream_.Read(answer));
      // Any other code would tell the client that its push was refused, though it has committed.
      if (!more || !answer.released()) return Unavailable("a slot of an update was not released");
      ring_.NoteReleased();
    }
    return absl::OkStatus();
  }

 private:
  FrameStream& stream_;
  SharedRing& ring_;
  size_t filled_ = 0;  // Bytes in the next slot.
};

}  // namespace stepwell::server
