#include "stepwell/rows.h"

#include <utility>

#include "base/status_macros.h"
#include "client/cpp/messages.h"
#include "client/cpp/row_checks.h"
#include "client/cpp/table_calls.h"
#include "client/cpp/table_messages.h"
#include "proto/error_detail.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {

bool IsFeedBroken(const absl::Status& status) {
  return DetailOf(status).reason() == v1::ErrorDetail::REASON_FEED_BROKEN;
}

absl::StatusOr<std::vector<float>> RowReader::Lookup(const std::string& table,
                                                     std::span<const int64_t> ids) {
  ASSIGN_OR_RETURN(NamedFloats found, Lookup({NamedIds{table, ids}}));
  return std::move(found[table]);
}

absl::StatusOr<NamedFloats> RowReader::Lookup(const std::vector<NamedIds>& tables) {
  return calls().Lookup(tables);
}

absl::StatusOr<RowRecords> RowReader::GetRows(const std::string& table,
                                              std::span<const int64_t> ids) {
  return calls().GetRows(table, ids);
}

absl::StatusOr<uint64_t> RowReader::Scan(const std::string& table, const TakeBatch& take,
                                         const ScanOptions& options) {
  return calls().Scan(table, take, options);
}

absl::Status RowWriter::LoadRows(const std::string& table, std::span<const int64_t> ids,
                                 std::span<const float> values) {
  return calls().WriteRows(table,
                           [&](const v1::Tensor& spec) { return RowsToLoad(spec, ids, values); });
}

absl::Status RowWriter::DeleteRows(const std::string& table, std::span<const int64_t> ids) {
  return calls().WriteRows(table, [&](const v1::Tensor& /*spec*/) -> absl::StatusOr<RowSpan> {
    return RowSpan{.form = v1::Rows::FORM_IDS, .ids = ids};
  });
}

absl::Status RowWriter::PutRows(const std::string& table, const RowRecords& records) {
  std::vector<float> joined;
  return calls().WriteRows(
      table, [&](const v1::Tensor& spec) { return RowsOfRecords(spec, records, joined); });
}

absl::Status RowWriter::AlterTable(const std::string& table, const TableChanges& changes) {
  ASSIGN_OR_RETURN(const v1::TableChange change, ChangeOf(table, changes));
  return calls().Change(change);
}

absl::Status RowWriter::DropTable(const std::string& table) {
  ASSIGN_OR_RETURN(v1::TableChange change, ChangeOf(table, {}));
  change.set_drop(true);
  return calls().Change(change);
}

absl::StatusOr<Editor> Client::Edit(const std::string& model) const {
  RETURN_IF_ERROR(CheckName("model", model));
  auto calls = std::make_unique<TableCalls>(connection_, Subject{.model = model});
  Wait wait = connection_->StartWait();
  RETURN_IF_ERROR(calls->List(wait).status());  // To hear now of a model that is not there.
  return Editor(std::move(calls));
}

Editor::Editor(std::unique_ptr<TableCalls> impl) : RowWriter(impl.get()), impl_(std::move(impl)) {}
Editor::Editor(Editor&&) noexcept = default;
Editor& Editor::operator=(Editor&&) noexcept = default;
Editor::~Editor() = default;

}  // namespace client
}  // namespace stepwell
