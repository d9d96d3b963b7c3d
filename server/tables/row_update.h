// What one batch of a change does to a table's records. Each is planned, which may fail or block
// and changes no row, and later applied, which does neither. Its slots stay held in between.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/optim/simple_optimizer.h"
#include "server/tables/row_ages.h"
#include "server/tables/table_rows.h"

namespace stepwell::server {

// Steps some rows of a table, laid out as a chunk. Returns false if a new value is not finite.
using RowStepper =
    absl::FunctionRef<bool(uint32_t table, optim::Chunk& rows, std::span<const float> gradients)>;

// A batch of gradients, each for a different row.
class RowStep {
 public:
  // For the step after `now`, when `lifetime` holds. `ages`, if any, are that step's, and are
  // brought up to date. `table` and `spec` must outlive it.
  static absl::StatusOr<RowStep> Plan(TableRows& table, const v1::Tensor& spec, RowBatch gradients,
                                      int64_t now, const Lifetime& lifetime, RowAges* ages);

  std::span<const uint32_t> slots() const { return slots_; }
  // How many of its rows are not live yet.
  size_t strangers() const { return strangers_.size(); }

  // Applying it takes Admit and then Step. Step may run for several batches at once.
  void Admit();
  [[nodiscard]] bool Step(RowStepper stepper) const;

 private:
  struct Stranger {
    uint32_t place = 0;  // In the batch.
    uint32_t sighting = RowMap::kNoSlot;
    uint32_t departure = RowMap::kNoSlot;
    float sightings = 1;  // With this one.
  };
  enum class Fate : uint8_t { kLive, kNew, kNotAdmitted };

  RowStep(TableRows& table, const v1::Tensor& spec, RowBatch gradients, int64_t step,
          const Lifetime& lifetime)
      : table_(&table),
        spec_(&spec),
        gradients_(std::move(gradients)),
        step_(step),
        lifetime_(lifetime) {}

  absl::Status MeetStrangers();
  optim::Chunk NewChunk(size_t rows) const;
  bool StepSome(std::span<const uint32_t> places, size_t count, optim::Chunk& chunk,
                RowStepper stepper) const;

  TableRows* table_;
  const v1::Tensor* spec_;
  RowBatch gradients_;
  int64_t step_;
  Lifetime lifetime_;
  std::vector<uint32_t> slots_;
  std::vector<Fate> fates_;
  std::vector<Stranger> strangers_;
};

// A batch of rows to replace or delete, or of counts of sightings to set.
class RowWrite {
 public:
  // What the batches of one write have in common.
  struct Setting {
    int64_t now = 0;
    int64_t changed = 0;  // As in Record.
    Lifetime lifetime;
    int64_t oldest_unexpired = 0;
    RowAges* ages = nullptr;                        // If set, Plan brings them up to date.
    absl::flat_hash_map<int64_t, int64_t> touched;  // By id: the step that `ages` now counts.
    bool lost_departures = false;                   // There was no room to remember a deletion.
  };

  // `table` must outlive it.
  static absl::StatusOr<RowWrite> Plan(TableRows& table, RowBatch batch, Setting& setting);

  // With kNoSlot for an id that it deletes, and that has no row.
  std::span<const uint32_t> slots() const { return slots_; }

  void Apply(const Setting& setting) const;

 private:
  RowWrite(TableRows& table, RowBatch batch) : table_(&table), batch_(std::move(batch)) {}

  // The step to store as the row's last touch. kNeverTouched deletes the row.
  int64_t Touched(size_t place, const Setting& setting) const;

  TableRows* table_;
  RowBatch batch_;
  std::vector<uint32_t> slots_;
  std::vector<uint32_t> sightings_;
  std::vector<uint32_t> departures_;
};

}  // namespace stepwell::server
