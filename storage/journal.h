#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "stepwell/stored/records.pb.h"
#include "tensor/buffer.h"

namespace stepwell::storage {

// What has happened to each model since its last snapshot: one log for each model id, whose entries
// have consecutive positions from 1. Thread-safe, provided that one thread at a time appends to a
// given log. Every call may block on I/O. Errors are typed as Recorder's are.
class Journal {
 public:
  // Reads an entry's chunks. A visitor calls it once it has freed those of earlier entries.
  using Load = absl::FunctionRef<absl::StatusOr<std::vector<BufferRef>>()>;
  using Visitor = absl::FunctionRef<absl::Status(uint64_t position,
                                                 const stored::JournalEntry& entry, Load load)>;

  virtual ~Journal() = default;

  // Adds an entry and the chunks that go with it, atomically; they are durable on return. After
  // ResourceExhausted nothing was added and the position may be used again. After any other failure
  // the entry is in doubt until the volume is reopened.
  virtual absl::Status Append(uint64_t model, uint64_t position, const stored::JournalEntry& entry,
                              std::span<const BufferRef> chunks) = 0;

  // Visits the entries past position `after` in order, with their chunks on `device`, and stops at
  // the first error. A gap or a wrong checksum is DataLoss.
  virtual absl::Status Replay(uint64_t model, uint64_t after, Device& device, Visitor visit) = 0;

  // Says that a Truncate through the latest entry is to come, so that later entries are kept apart
  // and all the space of the earlier ones can be freed. Does no I/O. Not beside an Append to
  // `model`.
  virtual void Cut(uint64_t model) = 0;

  // Drops the entries up to and including position `through`, and frees their space. May run beside
  // an Append to the same log, and does not hold it up.
  virtual absl::Status Truncate(uint64_t model, uint64_t through) = 0;

  // The models that have entries.
  virtual absl::StatusOr<std::vector<uint64_t>> Models() = 0;
};

}  // namespace stepwell::storage
