// The calls on tables that Model, Reader and Editor share. docs/tables.md explains them.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "stepwell/tables.h"

namespace stepwell {
inline namespace client {

class TableCalls;

struct ScanOptions {
  // Gives only the rows that have changed after this step, and the ids that have gone since.
  std::optional<uint64_t> since;
  // The generation of the scan that showed step `since`. Default: the one that this handle
  // remembers, if its last whole pass over the table showed that step.
  std::optional<uint64_t> generation;
};

// Some of a scan, borrowed until the function that is given it returns.
struct RowBatch {
  std::span<const int64_t> ids;
  // `dim` floats for each id in turn.
  std::span<const float> values;
  // With `since`: the ids that were deleted, expired or evicted.
  std::span<const int64_t> deleted;
  uint32_t dim = 0;
  // What the scan shows. They are the same in all its batches.
  uint64_t global_step = 0;
  uint64_t generation = 0;
};

// Whether a scan was refused because the table's history does not reach back to `since`, or the
// model has been restored. Scan the whole table then. The code of that error is kAborted.
bool IsFeedBroken(const absl::Status& status);

// Reads the tables of one model, at the server's latest step or in a checkpoint. No call creates a
// row.
class RowReader {
 public:
  // A row for each id, one after another.
  absl::StatusOr<std::vector<float>> Lookup(const std::string& table, std::span<const int64_t> ids);
  // The same for several tables, all at one step.
  absl::StatusOr<NamedFloats> Lookup(const std::vector<NamedIds>& tables);

  // Rows with their optimizer state, always as float32.
  absl::StatusOr<RowRecords> GetRows(const std::string& table, std::span<const int64_t> ids);

  using TakeBatch = std::function<absl::Status(const RowBatch& batch)>;
  // Gives `take` the rows of one step, in no set order and about a megabyte at a time, and returns
  // that step. At least one batch comes, and no id comes twice. An error from `take` ends the scan,
  // and is returned. The timeout applies to each batch. A failure before the first is retried, and
  // one after it is returned, so only a scan that succeeds is complete.
  absl::StatusOr<uint64_t> Scan(const std::string& table, const TakeBatch& take,
                                const ScanOptions& options = {});

 protected:
  // `calls` belongs to the derived handle, and stays in place when that is moved.
  explicit RowReader(TableCalls* calls) : calls_(calls) {}
  ~RowReader() = default;

  TableCalls& calls() { return *calls_; }

 private:
  TableCalls* calls_;
};

// Also changes them, outside any step and as durably as one. Each call does all of its work or
// none.
class RowWriter : public RowReader {
 public:
  // Sets rows, and gives them new optimizer state.
  absl::Status LoadRows(const std::string& table, std::span<const int64_t> ids,
                        std::span<const float> values);
  // Returns rows to their first values, and frees their room.
  absl::Status DeleteRows(const std::string& table, std::span<const int64_t> ids);
  // Sets rows as GetRows gave them.
  absl::Status PutRows(const std::string& table, const RowRecords& records);

  // Changes a table's options. Rows that have been forgotten do not come back.
  absl::Status AlterTable(const std::string& table, const TableChanges& changes);
  // Removes a table and its rows. Dropping it again does nothing, so every worker may.
  absl::Status DropTable(const std::string& table);

 protected:
  using RowReader::RowReader;
  ~RowWriter() = default;
};

// Reads and changes a model's tables without a seat, and holds none of its tensors. It follows a
// restore. For one thread at a time.
class Editor : public RowWriter {
 public:
  Editor(Editor&&) noexcept;
  Editor& operator=(Editor&&) noexcept;
  ~Editor();

 private:
  friend class Client;
  explicit Editor(std::unique_ptr<TableCalls> impl);

  std::unique_ptr<TableCalls> impl_;
};

}  // namespace client
}  // namespace stepwell
