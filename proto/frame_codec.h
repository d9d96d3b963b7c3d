// Reads and writes frames (see tensor.proto) without copying their `data`. What goes over the wire
// is ordinary protobuf, so the other side may just as well use generated code.

#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "google/protobuf/message_lite.h"
#include "proto/payload.h"

namespace stepwell {

// How much data senders put in a frame.
inline constexpr size_t kFrameBytes = size_t{1} << 20;

// A push of more than this starts with a frame that has no data, so that a server which is short of
// memory can make the rest wait.
inline constexpr size_t kUnannouncedBytes = size_t{128} << 10;

// The largest message that a server or client accepts. Lists of tensors can be long.
inline constexpr int kMaxMessageBytes = 32 << 20;

// Builds frames, one after another.
class FrameEncoder {
 public:
  // Adds `bytes` to the data without copying them, unless they are few. They must not change until
  // gRPC drops `owner`, which it may do on any thread, and after the write has completed.
  void Borrow(std::span<const std::byte> bytes, std::shared_ptr<const void> owner);

  // Adds `size` bytes to the data, for the caller to fill in before Finish.
  std::span<std::byte> Extend(size_t size);

  // The data added since the last Finish.
  size_t size() const { return size_; }

  // The frame made of `header`, whose own `data` is empty, and the data added.
  grpc::ByteBuffer Finish(const google::protobuf::MessageLite& header);

 private:
  std::vector<grpc::Slice> slices_ = std::vector<grpc::Slice>(1);  // The first is the header's.
  size_t size_ = 0;
};

// Takes frames apart, one after another.
class FrameDecoder {
 public:
  // Parses all of `frame` but its data into `header`. InvalidArgument if it is not such a message.
  absl::Status Decode(const grpc::ByteBuffer& frame, google::protobuf::MessageLite& header);

  // The data of the frame last decoded, which this object keeps alive until the next.
  Payload& payload() { return payload_; }

 private:
  std::vector<grpc::Slice> slices_;
  std::string header_bytes_;
  Payload rest_;
  Payload payload_;
};

}  // namespace stepwell
