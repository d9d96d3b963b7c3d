#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/optim/simple_optimizer.h"
#include "server/tables/row_hash.h"
#include "server/tables/row_map.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// One shard's rows of one table. It gives records their meaning: initial values, admission, expiry
// and optimizer state. Not thread-safe.
//
// Whether a row has expired follows from the model's step, which is `now` in every call. So results
// never depend on when its room is freed.
class Table {
 public:
  // A batch whose rows are in memory, and may be changed with nothing left to fail.
  struct Held {
    RowBatch batch;
    std::vector<uint32_t> slots;
    std::vector<uint32_t> sightings;  // In order, for the ids that may have or get a count.
    // From Admit: where in the batch the rows to step are, and which of those are new.
    std::vector<uint32_t> admitted;
    std::vector<bool> fresh;
  };

  // Steps some rows, laid out as a chunk. Returns false if a new value is not finite.
  using Stepper = absl::FunctionRef<bool(optim::Chunk& rows, std::span<float> gradients)>;

  // `spec` is sound, and is at `index` in the model's list.
  Table(RowSpace& space, uint32_t index, const v1::Tensor& spec);

  // As in RowMap.
  void Attach(storage::RowDatabase& database);
  absl::Status Load(const stored::Manifest& manifest, int64_t now);
  void Capture(std::vector<std::shared_ptr<RowChanges>>& changes);
  uint64_t unsaved_bytes() const { return rows_.unsaved_bytes() + sightings_.unsaved_bytes(); }
  bool on_disk() const { return spec_.device() == v1::DEVICE_DISK; }

  // Lets go of what is held, and frees some expired rows: enough to keep up with `rows` new ones.
  absl::Status BeginChange(size_t rows, int64_t now);
  // For a batch of gradients, each for a different row, or of rows to write.
  absl::StatusOr<Held> PrepareStep(RowBatch batch, int64_t now);
  absl::StatusOr<Held> PrepareWrite(RowBatch batch);

  // The step from `now` comes in two parts. The second may run for several batches at once.
  void Admit(Held& held, int64_t now);
  [[nodiscard]] bool Step(const Held& held, Stepper stepper) const;

  void Write(const Held& held, int64_t now);

  // As in RowMap.
  absl::Status EmptyCache();
  // Frees every row in memory that has expired, which a change does only by and by.
  absl::Status DropExpired(int64_t now);

  // Adds to `found` a batch of rows, in FORM_VALUES or FORM_RECORDS, for each batch of `ids`. On
  // disk, it lets go of what is held, and may block.
  absl::Status LookUp(std::span<const RowBatch> ids, v1::Rows::Form form, int64_t now,
                      std::vector<RowBatch>& found);

  // Adds pins that between them have all that the table is.
  void Pin(int64_t now, std::vector<std::shared_ptr<RowPin>>& pins);
  void RevokePinsIdleSince(absl::Time cutoff);

  // The size of all its records, and the memory that it takes.
  uint64_t bytes() const { return rows_.bytes() + sightings_.bytes(); }
  uint64_t memory_bytes() const { return rows_.memory_bytes() + sightings_.memory_bytes(); }
  // Its figures alone.
  v1::TableStatus Status() const;

 private:
  bool counts_sightings() const { return spec_.table().admit_after() > 1; }
  int64_t OldestLive(int64_t now) const;
  RowBatch::Shape ShapeOf(v1::Rows::Form form, size_t count) const;
  absl::Status CheckFits(const RowBatch& batch) const;
  bool Sight(uint32_t slot, int64_t now);
  void Gather(std::span<const uint32_t> slots, int64_t oldest, const RowBatch& found) const;
  optim::Chunk NewChunk(size_t rows) const;

  RowSpace& space_;
  const uint32_t index_;
  const v1::Tensor spec_;
  const size_t dim_;
  const RowInitializer initializer_;
  std::vector<float> initial_state_;
  RowMap rows_;
  RowMap sightings_;  // A count for each id that is not admitted yet.
};

}  // namespace stepwell::server
