#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "storage/recorder.h"
#include "storage/row_store.h"

namespace stepwell::storage {

// What a RowDatabase will be used for.
struct RowUse {
  bool read_only = false;
  // Whether a table is on disk, so that steps read and write the database. Otherwise only snapshots
  // write to it.
  bool paged = false;
  // Memory that the caller has reserved for the database. The bound that all databases share is
  // raised by the largest such loan among those that are open.
  uint64_t lent_bytes = 0;
};

// All the rows of one model on one server. Thread-safe.
class RowDatabase {
 public:
  virtual ~RowDatabase() = default;

  // Number 2t has the rows of the table at position t in the model's list, 2t + 1 its sightings,
  // and 2^20 + t the heads of the rows that have left it. The store keeps the database open. Does
  // no I/O.
  virtual std::unique_ptr<RowStore> Store(uint32_t number) = 0;
  // The size of its files, with the old versions of rows that they still have. Does no I/O.
  virtual uint64_t file_bytes() const { return 0; }

  // SetUse, Discard and Compact affect only the database's speed and size.

  virtual void SetUse(const RowUse& /*use*/) {}
  // Frees the rows of a store that will never be read again.
  virtual absl::Status Discard(uint32_t /*number*/) { return absl::OkStatus(); }
  // Rewrites its files, with no old version of any row but those that a view still shows.
  virtual absl::Status Compact() { return absl::OkStatus(); }
};

// The files of a record, which stay readable even if it is removed. For one thread at a time; calls
// block. It must not outlive its store.
class HeldRecord {
 public:
  virtual ~HeldRecord() = default;

  virtual const stored::RecordFiles& files() const = 0;
  // Fills `out` from the file at that place in the list.
  virtual absl::Status Read(int file, uint64_t offset, std::span<std::byte> out) = 0;
  // Reads all of that file, and checks it. DataLoss if it is damaged.
  virtual absl::Status Verify(int file) = 0;
};

// A record that is being made from the files of one on another server. Destroying it before Commit
// leaves nothing behind. For one thread at a time; calls block. It must not outlive its store.
class RecordCopy {
 public:
  virtual ~RecordCopy() = default;

  // Adds to the end of the file at that place in the list. A file is finished before the next
  // begins.
  virtual absl::Status Append(int file, std::span<const std::byte> bytes) = 0;
  // Takes that file from record `key` of this store, which has one with the same id.
  virtual absl::Status Share(int file, const std::string& key) = 0;
  // As Recorder::Record commits. DataLoss unless the files are those that were listed.
  virtual absl::Status Commit() = 0;
};

// One model's records, of which those of its state may have rows as well. Records never change, and
// share the files of what they have in common, so each costs only what differs from the one before:
// the rows that were written since, and the tensors whose Manifest.versions differ.
class RecordStore : public Recorder {
 public:
  // Opens a working copy of the rows of record `key`, in a time that does not depend on their
  // number. An empty key gives an empty database, which does no I/O and cannot fail. Writes become
  // durable only through RecordRows. The copy may outlive the record and this store.
  virtual absl::StatusOr<std::shared_ptr<RowDatabase>> OpenRows(const std::string& key,
                                                                const RowUse& use = {}) = 0;

  // Makes `rows`, as they stand, part of the record that the next Record under `key` commits. They
  // came from OpenRows, and a write to them that runs meanwhile may or may not be included.
  virtual absl::Status RecordRows(const std::string& key, RowDatabase& rows) = 0;

  // Reads all of a record, and checks it. DataLoss if it is damaged.
  virtual absl::Status Verify(const std::string& key) = 0;

  // These move a record between servers as files, which records may share. ListFiles and Hold take
  // no time in proportion to the record's size. BeginCopy fails with InvalidArgument if no record
  // could have those `files`.
  virtual absl::StatusOr<stored::RecordFiles> ListFiles(const std::string& key) = 0;
  virtual absl::StatusOr<std::unique_ptr<HeldRecord>> Hold(const std::string& key) = 0;
  virtual absl::StatusOr<std::unique_ptr<RecordCopy>> BeginCopy(
      const stored::RecordFiles& files) = 0;
};

// How a volume's disk and database are doing. What a volume does not have is 0.
struct VolumeStats {
  uint64_t disk_bytes = 0;  // The size of the file system.
  uint64_t table_bytes = 0;
  uint64_t memtable_bytes = 0;
  uint64_t pending_compaction_bytes = 0;
  uint64_t background_errors = 0;
  bool writes_stalled = false;  // Slowed or stopped, until flushes and compactions catch up.
};

// Makes the record stores of one volume, which share its memory and threads. Thread-safe; outlives
// them.
class RecordStores {
 public:
  virtual ~RecordStores() = default;

  // The store in `directory`, which need not exist yet. It has that to itself, and clears away what
  // a crash left there when it is first used. Does no I/O.
  virtual std::unique_ptr<RecordStore> Open(const std::filesystem::path& directory) = 0;

  // For monitoring. Does not wait for a write.
  virtual VolumeStats Stats() const { return {}; }
};

}  // namespace stepwell::storage
