#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "storage/file_system.h"
#include "storage/log/frame.h"
#include "tensor/buffer.h"

namespace stepwell::storage {

// Writes one frame, in bounded memory, and does not sync it. Large chunks go to the disk from where
// they are, and are checksummed meanwhile. The rest is gathered into buffers.
//
// For one thread at a time; calls block. A failure leaves no whole frame, and this object fit only
// to be destroyed.
class FrameWriter {
 public:
  // `file` and `buffers` must outlive it. The frame will have about `expected_bytes`.
  FrameWriter(File& file, Device& buffers, uint64_t offset, uint64_t expected_bytes);

  // Whether `chunks` begin with the very buffers that it has been given so far.
  bool IsContinuedBy(std::span<const BufferRef> chunks) const;

  // Both take all of the frame's chunks so far, which must begin with those of any earlier call.
  // WriteAhead writes only chunks, and Finish completes the frame.
  absl::Status WriteAhead(std::span<const BufferRef> chunks);
  absl::Status Finish(const FrameHeader& header, uint64_t salt, const std::string& entry,
                      std::span<const BufferRef> chunks);

 private:
  using Bytes = std::span<const std::byte>;

  // What one write takes to the disk.
  struct Stripe {
    std::vector<Bytes> pieces;
    std::vector<BufferRef> gathered;
  };

  void AddChunks(std::span<const BufferRef> chunks);
  void AddPiece(Bytes piece, uint64_t seed);
  void PadTo(uint64_t end);
  void Gather(Bytes bytes);
  // Makes the whole blocks that have been gathered a part of the stripe.
  void EndRun();
  // Starts to write the stripe, once the one before has been written.
  void Flush(std::launch how);
  absl::Status AwaitWrite();

  File& file_;
  Device& buffers_;
  const uint64_t offset_;
  uint64_t end_ = 0;      // The offset in the frame past what has been added.
  uint64_t flushed_ = 0;  // The offset in the frame at which `stripe_` starts.
  std::vector<std::weak_ptr<Buffer>> chunks_;
  std::vector<ChunkNote> index_;

  const BufferRef first_;  // It begins with the header.
  BufferRef current_;
  size_t gathered_ = 0;    // The bytes that are in use in `current_`.
  size_t in_stripes_ = 0;  // How many of them have been given to a stripe.
  Stripe stripe_;
  absl::Status status_;
  std::future<absl::Status> under_way_;
};

}  // namespace stepwell::storage
