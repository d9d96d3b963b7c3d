#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/tables/row_gather.h"
#include "server/tables/row_history.h"
#include "server/tables/row_update.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// One shard of one table, through time: its options, which rows are live, its history, and the
// change that is planned for it.
//
// One thread at a time is its writer. A change is Begin and any plans, which may fail or block and
// which no reader can tell, and then Apply. Readers hold `readers` shared.
class Table {
 public:
  // With no rows, and in memory. `spec` is sound, and is at `index` in the model's list. `now` is
  // the model's step.
  Table(RowSpace& space, absl::Mutex& readers, uint32_t index, const v1::Tensor& spec, int64_t now,
        int64_t earliest_since);

  const std::string& description() const { return description_; }
  const v1::Tensor& spec() const { return spec_; }
  TableRows& records() { return records_; }
  const TableRows& records() const { return records_; }
  bool on_disk() const { return records_.rows.on_disk(); }

  // For the writer.

  // Changes no row. No plan may be outstanding. May block.
  absl::Status MoveTo(v1::Device device, uint64_t cache_bytes);
  // Loads the table's part of a record. Its maps must be attached to that record's database.
  // Blocks.
  absl::Status Load(const stored::Manifest& manifest);
  // The memory that the table's part of a record would take.
  uint64_t MemoryFor(const stored::Manifest& manifest) const;
  void Save(stored::TableState& state) const;

  // Forgets any plan, and the rows as they were before the latest change, which no reader may be
  // shown any more. Gives back the memory that it can.
  void Settle();
  // Frees some rows that are no longer live. The work is in proportion to `about`, the number of
  // rows that the next change touches.
  absl::Status Sweep(size_t about);

  // `now` is the model's step, and `next` its step after the change.
  void Begin(int64_t now, int64_t next);
  absl::Status PlanStep(RowBatch gradients);
  // Rows that are `initial` count as having been there since step 0, so no feed reports them.
  absl::Status PlanWrite(RowBatch batch, bool initial);
  // `spec` is the table's own after a v1::TableChange. The rows go to the device in `spec` only if
  // `moved` is true.
  absl::Status PlanOptions(const v1::Tensor& spec, bool moved);
  // The counts of its rows after the planned change, before any eviction. Null unless it will have
  // a bound.
  const RowAges* planned_ages() const { return plan_ && plan_->ages ? &*plan_->ages : nullptr; }
  const v1::Table& planned_options() const;

  // To apply the plan, call StartApplying, take the steps that it returns on any threads, and call
  // FinishApplying with the cutoff that the bound calls for, if any.
  std::span<const RowStep> StartApplying();
  void FinishApplying(const v1::Table::Cutoff* cutoff);

  // Brings rows into its cache, as far as it has room. No plan may be outstanding. May block.
  absl::Status Warm(std::span<const int64_t> ids);

  // Pins of the rows as they are now: with their state and the sightings, or else for a scan.
  std::vector<std::shared_ptr<RowPin>> PinAll();
  absl::StatusOr<std::vector<std::shared_ptr<RowPin>>> PinScan(const v1::PullRequest::Scan& scan);

  // Its figures, and the options that a status shows.
  v1::TableStatus Status() const;

  // For readers.

  // The table as it is or, with `before`, as it was before the change that has not been settled.
  // Empty if the old rows were not kept; asking for them makes the next changes keep theirs.
  std::optional<RowView> View(bool before, int64_t since) const;
  void CountLookUp(absl::Duration elapsed) const;

 private:
  struct Plan {
    int64_t next = 0;
    std::vector<RowStep> steps;
    std::vector<RowWrite> writes;
    RowWrite::Setting setting;
    std::optional<v1::Tensor> spec;
    std::optional<RowAges> ages;
  };

  struct Before {
    Lifetime lifetime;
    bool changes_rows = false;
    std::unique_ptr<OldRows> rows;
  };

  Lifetime LifetimeAt(int64_t step) const;
  absl::Status CheckFits(const RowBatch& batch) const;
  absl::Status SweepRows(size_t count);
  void NoteDepartures(std::span<const Record> heads);
  absl::Status TrimHistory(size_t count);
  void ForgetHistoryBefore(int64_t step);
  RowSelection Since(int64_t step) const;

  absl::Mutex& readers_;
  const std::string description_;
  TableRows records_;
  v1::Tensor spec_;  // With its cutoff up to date.
  int64_t now_;
  std::optional<RowAges> ages_;  // If it has a bound.
  std::optional<Plan> plan_;
  size_t newcomers_ = 0;  // In the latest step that it had rows in.
  uint64_t evictions_ = 0;

  // These change only under `readers_`.
  Lifetime lifetime_;
  RowHistory history_;
  std::optional<Before> before_;

  // When a reader last wanted rows that a change was overwriting, in nanoseconds of Unix time.
  mutable std::atomic<int64_t> contended_at_ = 0;
  mutable std::array<std::atomic<uint64_t>, 15> lookups_{};  // As in v1::TableStatus.
  mutable std::atomic<int64_t> lookup_nanoseconds_ = 0;
};

// The refusal of a scan that could not be complete.
absl::Status FeedBroken(const std::string& why);
bool IsFeedBroken(const absl::Status& status);

}  // namespace stepwell::server
