#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "client/cpp/lookups.h"
#include "client/cpp/row_frames.h"
#include "client/cpp/subject.h"
#include "stepwell/rows.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// Makes the calls of RowReader and RowWriter, which have the contracts, for any kind of handle. A
// worker's handle overrides the hooks, to look after its seat. For one thread at a time.
class TableCalls {
 public:
  TableCalls(std::shared_ptr<const Connection> connection, Subject subject);
  TableCalls(const TableCalls&) = delete;
  TableCalls& operator=(const TableCalls&) = delete;
  virtual ~TableCalls() = default;

  // The model's tensors and tables as the server has them now, with any that were removed.
  absl::StatusOr<std::vector<v1::Tensor>> List(Wait& wait);

  absl::StatusOr<NamedFloats> Lookup(const std::vector<NamedIds>& tables);
  absl::StatusOr<RowRecords> GetRows(const std::string& table, std::span<const int64_t> ids);
  absl::StatusOr<uint64_t> Scan(const std::string& table, const RowReader::TakeBatch& take,
                                ScanOptions options);

  // Writes the rows that `make` returns, given the table's description.
  using MakeRows = absl::FunctionRef<absl::StatusOr<RowSpan>(const v1::Tensor& table)>;
  absl::Status WriteRows(const std::string& table, MakeRows make);
  absl::Status Change(const v1::TableChange& change);

  const Connection& connection() const { return *connection_; }

 protected:
  // Runs at the start of each of the user's calls, and gives it its deadline.
  virtual absl::StatusOr<Wait> Begin() { return connection_->StartWait(); }
  // Sees the outcome of every request, and returns it.
  virtual absl::Status NoteAnswer(absl::Status status) { return status; }
  // Prefixes an error that the client found with the model's name, and any worker's, as the server
  // does with its own errors.
  virtual absl::Status Blame(const absl::Status& status) const;
  virtual absl::Status NoteDroppedTable(Wait& /*wait*/) { return absl::OkStatus(); }

  const Subject& subject() const { return subject_; }
  void DropLookups() { lookups_.Drop(); }

 private:
  // Asks the server each time, since any client may add or drop a table between two steps.
  absl::StatusOr<v1::Tensor> FindTable(const std::string& name, Wait& wait);
  absl::StatusOr<v1::Tensor> FindTable(const std::string& name,
                                       std::span<const v1::Tensor> tensors) const;
  // Makes a WriteRows call, with retries. `rows` may be null.
  absl::Status Write(v1::WriteRowsRequest request, const RowSpan* rows, Wait& wait);

  const std::shared_ptr<const Connection> connection_;
  const Subject subject_;
  Lookups lookups_{*connection_, subject_};
  // By table, what the last scan that reached its end showed.
  std::map<std::string, v1::Version> scanned_;
};

}  // namespace client
}  // namespace stepwell
