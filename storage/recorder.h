#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "stepwell/stored/records.pb.h"
#include "tensor/buffer.h"
#include "tensor/chunks.h"
#include "tensor/dtype.h"

namespace stepwell::storage {

// How floats are stored. Integers and bits are always kept whole. Only kFull and kDouble lose
// nothing.
enum class Precision { kFull, kHalf, kBFloat16, kDouble };

DType FloatType(Precision precision);

// OutOfRange, naming `holder`, if a finite value would become infinite as `type`.
absl::Status CheckFits(const std::string& holder, std::span<const float> floats, DType type);

// A record that is open for reading. It stays readable even if it is replaced or removed, but
// must not outlive its recorder.
struct LoadedRecord {
  stored::Manifest manifest;
  // The chunks of `manifest.tensors()`, as their dtypes say, whatever the stored precision.
  std::unique_ptr<ChunkSource> chunks;
};

// Saves and loads records, after Burn's trait of the same name. A record is a manifest and a run of
// items, one for each chunk of its tensors and then for each batch of rows. An adapter saves and
// loads items; on top of that every adapter gets Record and Load, with metadata, precision and
// devices.
//
// Thread-safe. Every call may block on I/O. Errors are typed by their code:
//   NotFound           there is no such record
//   DataLoss           it is damaged, or contradicts its manifest
//   Unimplemented      it was written in a newer format
//   ResourceExhausted  the disk is full
//   Unavailable        any other failure of the medium
class Recorder {
 public:
  // A record in the making. Destroying it before Commit leaves nothing behind.
  class ItemWriter {
   public:
    virtual ~ItemWriter() = default;
    // Before the items of a record that has tensors, for an adapter that lays them out by those.
    virtual void Begin(const stored::Manifest& /*manifest*/) {}
    virtual absl::Status Append(std::span<const std::byte> item) = 0;
    virtual absl::Status Commit(const stored::Manifest& manifest) = 0;
  };

  class ItemReader {
   public:
    virtual ~ItemReader() = default;
    virtual const stored::Manifest& manifest() const = 0;
    // The next item, valid until the following call.
    virtual absl::StatusOr<std::span<const std::byte>> Next() = 0;
  };

  using ChooseDevice = std::function<Device&(const v1::Tensor&)>;

  virtual ~Recorder() = default;

  // Stores `manifest`, whose metadata it fills in, with the chunks of its tensors and any rows,
  // holding one at a time. The record replaces any other under `key` atomically, and is durable on
  // return. After a failure or a crash, `key` holds the old record or the new one, whole. A finite
  // value that `precision` cannot hold is refused as OutOfRange. Rows are always kept whole.
  absl::Status Record(const std::string& key, stored::Manifest manifest, ChunkSource& chunks,
                      Precision precision = Precision::kFull);

  // As Record, for a record with no tensors whose bytes arrive piece by piece. Load gives the
  // pieces back as batches of rows. Commit fills in the manifest's metadata and its count of them.
  absl::StatusOr<std::unique_ptr<ItemWriter>> RecordPieces(const std::string& key);

  // Opens a record. Its chunks are read, checked and allocated on `device` as they are asked for.
  absl::StatusOr<LoadedRecord> Load(const std::string& key, Device& device);
  // As above, with each tensor's chunks at rest on the device that `choose` gives for it. Batches
  // of rows go where a default v1::Tensor would.
  absl::StatusOr<LoadedRecord> Load(const std::string& key, ChooseDevice choose);

  // A record's manifest alone.
  absl::StatusOr<stored::Manifest> Describe(const std::string& key);

  // The keys that start with `prefix`, in order.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) = 0;

  // Removes a record durably and frees its space.
  virtual absl::Status Remove(const std::string& key) = 0;

 protected:
  // For a record's metadata: "rocksdb", "memory".
  virtual std::string format() const = 0;
  virtual absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& key) = 0;
  virtual absl::StatusOr<std::unique_ptr<ItemReader>> LoadItems(const std::string& key) = 0;

 private:
  // LoadItems, for a record whose manifest this release can make sense of.
  absl::StatusOr<std::unique_ptr<ItemReader>> OpenChecked(const std::string& key);
};

// Unimplemented for a record in a later release's format.
absl::Status CheckNotNewer(const stored::RecordMetadata& metadata);

}  // namespace stepwell::storage
