#include "client/cpp/table_calls.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/messages.h"
#include "client/cpp/replica.h"
#include "client/cpp/row_checks.h"
#include "client/cpp/table_scan.h"

namespace stepwell {
inline namespace client {
namespace {

// Divides rows that came in FORM_RECORDS into their values and the slots of their state.
RowRecords SplitRecords(const v1::Tensor& table, std::span<const int64_t> ids, FoundRows found) {
  RowRecords records = {.ids = {ids.begin(), ids.end()}, .steps = std::move(found.steps)};
  size_t column = 0;
  const auto gather = [&](std::vector<float>& to, size_t width) {
    to.resize(ids.size() * width);
    for (size_t row = 0; row < ids.size(); ++row) {
      std::copy_n(found.floats.data() + row * found.width + column, width, to.data() + row * width);
    }
    column += width;
  };
  gather(records.values, DimOf(table));
  for (const auto& slot : table.table().slots()) gather(records.state[slot.name()], slot.width());
  return records;
}

RowBatch BatchOf(const TableScan& scan, const std::optional<RowSpan>& rows) {
  RowBatch batch = {.dim = DimOf(scan.table()),
                    .global_step = scan.version().step(),
                    .generation = scan.version().generation()};
  if (!rows) return batch;
  (rows->form == v1::Rows::FORM_IDS ? batch.deleted : batch.ids) = rows->ids;
  batch.values = rows->floats;
  return batch;
}

// A scan that was started again would show another step, so the caller has to hear of this.
absl::Status ExplainBrokenScan(const absl::Status& status, const std::string& table) {
  const bool timed_out = status == Timeout();
  if (!timed_out && !absl::IsUnavailable(status)) return status;
  return Restate(status, status.code(),
                 absl::StrCat("the scan of table ", Quoted(table), " broke off (",
                              timed_out ? "it timed out" : status.message(),
                              "), so it is incomplete; scan again"));
}

}  // namespace

TableCalls::TableCalls(std::shared_ptr<const Connection> connection, Subject subject)
    : connection_(std::move(connection)), subject_(std::move(subject)) {}

absl::Status TableCalls::Blame(const absl::Status& status) const {
  return Annotate(status, "model ", Quoted(subject_.model));
}

absl::StatusOr<std::vector<v1::Tensor>> TableCalls::List(Wait& wait) {
  v1::PullRequest request = subject_.NewPull();
  request.set_list_only(true);
  v1::Update::Header header;
  RETURN_IF_ERROR(NoteAnswer(connection_->Retry(wait, [&]() -> absl::Status {
    const std::unique_ptr<Call> call = connection_->Start("Pull");
    RETURN_IF_ERROR(call->WriteLast(request, wait.deadline));
    v1::Update frame;
    ASSIGN_OR_RETURN(header, ReadHeader(*call, frame, wait));
    call->AwaitEnd(wait.deadline);
    return absl::OkStatus();
  })));
  return std::vector(std::move_iterator(header.mutable_tensors()->begin()),
                     std::move_iterator(header.mutable_tensors()->end()));
}

absl::StatusOr<v1::Tensor> TableCalls::FindTable(const std::string& name, Wait& wait) {
  ASSIGN_OR_RETURN(const std::vector<v1::Tensor> tensors, List(wait));
  return FindTable(name, tensors);
}

absl::StatusOr<v1::Tensor> TableCalls::FindTable(const std::string& name,
                                                 std::span<const v1::Tensor> tensors) const {
  const auto found = std::ranges::find_if(
      tensors, [&](const v1::Tensor& each) { return !each.removed() && each.name() == name; });
  RETURN_IF_ERROR(Blame(CheckIsTable(name, found == tensors.end() ? nullptr : &*found)));
  if (!HasTableShape(*found)) return BrokenProtocol(Describe(*found), " has an impossible shape");
  return *found;
}

absl::StatusOr<NamedFloats> TableCalls::Lookup(const std::vector<NamedIds>& tables) {
  ASSIGN_OR_RETURN(Wait wait, Begin());
  NamedFloats floats;
  for (const NamedIds& table : tables) {
    RETURN_IF_ERROR(CheckName("table", table.name));
    if (!floats.try_emplace(table.name).second) {
      return InvalidArgument("table ", Quoted(table.name), " is listed twice; list it once");
    }
  }
  if (tables.empty()) return floats;

  auto found = lookups_.Find(tables, v1::Rows::FORM_VALUES, wait);
  RETURN_IF_ERROR(NoteAnswer(found.status()));
  for (size_t at = 0; at < tables.size(); ++at) {
    floats[tables[at].name] = std::move((*found)[at].floats);
  }
  return floats;
}

absl::StatusOr<RowRecords> TableCalls::GetRows(const std::string& table,
                                               std::span<const int64_t> ids) {
  ASSIGN_OR_RETURN(Wait wait, Begin());
  ASSIGN_OR_RETURN(const v1::Tensor spec, FindTable(table, wait));
  auto found = lookups_.Find({{table, ids}}, v1::Rows::FORM_RECORDS, wait);
  RETURN_IF_ERROR(NoteAnswer(found.status()));
  if (!ids.empty() && found->front().width != RecordWidth(spec)) {
    return Blame(RolledBack("table ", Quoted(table), " was replaced during the call; repeat it"));
  }
  return SplitRecords(spec, ids, std::move(found->front()));
}

absl::StatusOr<uint64_t> TableCalls::Scan(const std::string& table,
                                          const RowReader::TakeBatch& take, ScanOptions options) {
  ASSIGN_OR_RETURN(Wait wait, Begin());
  if (const auto last = scanned_.find(table);
      !options.generation && last != scanned_.end() && options.since == last->second.step()) {
    options.generation = last->second.generation();
  }

  std::unique_ptr<TableScan> scan;
  absl::StatusOr<std::optional<RowSpan>> rows;
  RETURN_IF_ERROR(NoteAnswer(connection_->Retry(wait, [&]() -> absl::Status {
    scan.reset();
    ASSIGN_OR_RETURN(scan, TableScan::Start(*connection_, subject_, table, options, wait));
    rows = scan->Next();
    return rows.status();
  })));
  do {
    RETURN_IF_ERROR(take(BatchOf(*scan, *rows)));
    wait = connection_->StartWait();
    rows = scan->Next();
    RETURN_IF_ERROR(NoteAnswer(ExplainBrokenScan(rows.status(), table)));
  } while (*rows);
  scanned_[table] = scan->version();
  return scan->version().step();
}

absl::Status TableCalls::WriteRows(const std::string& table, MakeRows make) {
  ASSIGN_OR_RETURN(Wait wait, Begin());
  ASSIGN_OR_RETURN(const v1::Tensor spec, FindTable(table, wait));
  absl::StatusOr<RowSpan> rows = make(spec);
  RETURN_IF_ERROR(Blame(rows.status()));
  if (rows->ids.empty()) return absl::OkStatus();
  rows->name = table;
  return Write({}, &*rows, wait);
}

absl::Status TableCalls::Change(const v1::TableChange& change) {
  ASSIGN_OR_RETURN(Wait wait, Begin());
  // Check the name here, because the server ignores a drop of a table that it does not have.
  ASSIGN_OR_RETURN(const std::vector<v1::Tensor> tensors, List(wait));
  const bool was_dropped = std::ranges::any_of(tensors, [&](const v1::Tensor& each) {
    return each.removed() && each.former_name() == change.table();
  });
  if (!change.drop() || !was_dropped) RETURN_IF_ERROR(FindTable(change.table(), tensors).status());
  v1::WriteRowsRequest request;
  *request.add_changes() = change;
  RETURN_IF_ERROR(Write(std::move(request), nullptr, wait));
  return change.drop() ? NoteDroppedTable(wait) : absl::OkStatus();
}

absl::Status TableCalls::Write(v1::WriteRowsRequest request, const RowSpan* rows, Wait& wait) {
  subject_.NameIn(request);
  return NoteAnswer(connection_->Retry(wait, [&]() -> absl::Status {
    const std::unique_ptr<Call> call = connection_->Start("WriteRows");
    v1::WriteRowsRequest frame = request;
    if (rows != nullptr) RETURN_IF_ERROR(WriteRowFrames(*rows, frame, *call, wait.deadline));
    v1::WriteRowsResponse response;
    return Conclude(*call, frame, response, wait.deadline);
  }));
}

}  // namespace client
}  // namespace stepwell
