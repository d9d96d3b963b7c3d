// A blob is a record that holds the contents of some attachments, back to back. It is written once,
// and snapshots and checkpoints only refer to it.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/payload.h"
#include "stepwell/v1/tensor.pb.h"
#include "storage/recorder.h"

namespace stepwell::server {

using Attachments = google::protobuf::RepeatedPtrField<v1::Attachment>;

// Writes contents to the disk as they arrive, so that they take no memory. For one thread at a
// time. Destroying it before Commit leaves nothing behind.
class BlobWriter {
 public:
  // `attachments` are those of the call, and have been checked.
  BlobWriter(storage::Recorder& recorder, std::string key, Attachments attachments);

  // The attachments, each with the blob and the offset at which its contents will be.
  const Attachments& attachments() const { return manifest_.attachments(); }
  // The size of the contents that are to come.
  uint64_t bytes() const { return bytes_; }

  // Takes in a slice of DTYPE_BYTES. Blocks.
  absl::Status Add(const v1::Slice& slice, Payload& data);

  // Makes the blob durable, if there is any need for one. InvalidArgument if some contents did not
  // come. Blocks.
  absl::Status Commit();

 private:
  void SkipToFramed();

  storage::Recorder& recorder_;
  const std::string key_;
  stored::Manifest manifest_;
  uint64_t bytes_ = 0;
  std::unique_ptr<storage::Recorder::ItemWriter> pieces_;
  int next_ = 0;           // The attachment whose contents are due,
  uint64_t received_ = 0;  // and how much of them has come.
};

// Reads the contents of attachments. It holds their blobs open, so removing those does it no harm.
// For one thread at a time.
class BlobReader {
 public:
  using Use = absl::FunctionRef<absl::Status(std::span<const std::byte>, const BufferRef& owner)>;

  // Puts `attachments` in the order in which they must be read. Blocks.
  static absl::StatusOr<BlobReader> Open(storage::Recorder& recorder, Device& device,
                                         Attachments& attachments);

  // Gives `use` the framed contents of `attachment`, in pieces of at most a chunk. Attachments must
  // be read in the order that Open gave them. Blocks.
  absl::Status Read(const v1::Attachment& attachment, Use use);

 private:
  struct Cursor {
    std::unique_ptr<ChunkSource> pieces;
    BufferRef piece;
    uint64_t end = 0;  // Of `piece`, in the blob.
  };

  std::map<std::string, Cursor> blobs_;
};

}  // namespace stepwell::server
