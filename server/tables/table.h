#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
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

  const std::string& description() const { return description_; }
  bool on_disk() const { return spec_.device() == v1::DEVICE_DISK; }
  // Between them, these have all that the table is.
  const std::vector<RowMap*>& maps() const { return maps_; }
  // Rows that were last touched before this step have expired.
  int64_t OldestLive(int64_t now) const;

  // Lets go of what is held, looks at the next `count` rows, and frees those that have expired.
  absl::Status Sweep(size_t count, int64_t now);
  // For a batch of gradients, each for a different row, or of rows to write.
  absl::StatusOr<Held> PrepareStep(RowBatch batch, int64_t now);
  absl::StatusOr<Held> PrepareWrite(RowBatch batch);

  // The step from `now` comes in two parts. The second may run for several batches at once.
  void Admit(Held& held, int64_t now);
  [[nodiscard]] bool Step(const Held& held, Stepper stepper) const;

  void Write(const Held& held, int64_t now);

  // Adds to `found` a batch of rows, in FORM_VALUES or FORM_RECORDS, for each batch of `ids`. On
  // disk, it lets go of what is held, and may block.
  absl::Status LookUp(std::span<const RowBatch> ids, v1::Rows::Form form, int64_t now,
                      std::vector<RowBatch>& found);

  // Its figures alone.
  v1::TableStatus Status() const;

 private:
  bool counts_sightings() const { return spec_.table().admit_after() > 1; }
  absl::Status CheckFits(const RowBatch& batch) const;
  bool Sight(uint32_t slot, int64_t now);
  void Gather(std::span<const uint32_t> slots, int64_t oldest, const RowBatch& found) const;
  optim::Chunk NewChunk(size_t rows) const;

  RowSpace& space_;
  const uint32_t index_;
  const v1::Tensor spec_;
  const std::string description_;
  const size_t dim_;
  const RowInitializer initializer_;
  std::vector<float> initial_state_;
  RowMap rows_;
  RowMap sightings_;  // A count for each id that is not admitted yet.
  std::vector<RowMap*> maps_ = {&rows_};
};

}  // namespace stepwell::server
