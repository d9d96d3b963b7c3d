#include "client/cpp/lookups.h"

#include <algorithm>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/messages.h"

namespace stepwell {
inline namespace client {
namespace {

// Divides rows in FORM_RECORDS among the members of `records`.
void AppendRecords(const v1::Tensor& table, const RowSpan& rows, RowRecords& records) {
  records.ids.insert(records.ids.end(), rows.ids.begin(), rows.ids.end());
  records.steps.insert(records.steps.end(), rows.steps.begin(), rows.steps.end());
  size_t column = 0;
  const auto append = [&](std::vector<float>& to, size_t width) {
    for (size_t row = 0; row < rows.ids.size(); ++row) {
      const auto floats = rows.floats.subspan(row * rows.width + column, width);
      to.insert(to.end(), floats.begin(), floats.end());
    }
    column += width;
  };
  append(records.values, DimOf(table));
  for (const auto& slot : table.table().slots()) append(records.state[slot.name()], slot.width());
}

}  // namespace

absl::StatusOr<NamedFloats> Lookups::Find(const std::vector<NamedIds>& wanted, Wait& wait) {
  NamedFloats found;
  for (const NamedIds& table : wanted) {
    RETURN_IF_ERROR(CheckName("table", table.name));
    if (!found.try_emplace(table.name).second) {
      return InvalidArgument("table ", Quoted(table.name), " is listed twice; list it once");
    }
  }
  if (wanted.empty()) return found;

  const auto take = [&](const NamedIds& table, const RowSpan& rows) {
    std::vector<float>& values = found[table.name];
    values.insert(values.end(), rows.floats.begin(), rows.floats.end());
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(connection_.Retry(wait, [&] {
    for (auto& [name, values] : found) values.clear();
    return Exchange(wanted, v1::Rows::FORM_VALUES, take, wait);
  }));
  return found;
}

absl::StatusOr<RowRecords> Lookups::FindRecords(const Replica& replica, const std::string& table,
                                                std::span<const int64_t> ids, Wait& wait) {
  ASSIGN_OR_RETURN(const uint32_t index, replica.FindTable(table));
  const v1::Tensor& spec = replica.tensor(index);
  RowRecords records;
  const auto take = [&](const NamedIds& /*table*/, const RowSpan& rows) {
    if (rows.width != RecordWidth(spec)) {
      return RolledBack("table ", Quoted(table), " is not as it was; pull, or open it again");
    }
    AppendRecords(spec, rows, records);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(connection_.Retry(wait, [&] {
    records = {};
    AppendRecords(spec, {}, records);  // Every slot is there, even with no rows.
    return Exchange({{table, ids}}, v1::Rows::FORM_RECORDS, take, wait);
  }));
  return records;
}

absl::Status Lookups::Exchange(const std::vector<NamedIds>& wanted, v1::Rows::Form form, Take take,
                               Wait& wait) {
  absl::Status status = Send(wanted, form, wait.deadline);
  if (status.ok()) status = Receive(wanted, form, take, wait);
  if (!status.ok()) Drop();
  return status;
}

absl::Status Lookups::Send(const std::vector<NamedIds>& wanted, v1::Rows::Form form,
                           absl::Time deadline) {
  v1::LookupRequest frame;
  if (!call_) {
    call_ = connection_.Start("Lookup");
    frame = opening_;
  }
  for (const auto& [name, ids] : wanted) {
    RETURN_IF_ERROR(WriteRowFrames({.name = name, .form = v1::Rows::FORM_IDS, .ids = ids}, frame,
                                   *call_, deadline));
  }
  frame.set_last(true);
  frame.set_records(form == v1::Rows::FORM_RECORDS);
  frame.mutable_encoding()->set_wire(wire_);
  return call_->Write(frame, deadline);
}

absl::Status Lookups::Receive(const std::vector<NamedIds>& wanted, v1::Rows::Form form, Take take,
                              Wait& wait) {
  auto next = wanted.begin();
  const NamedIds* table = nullptr;
  std::span<const int64_t> awaited;  // Of that table.
  const auto advance = [&] {
    for (; awaited.empty() && next != wanted.end(); ++next) {
      table = &*next;
      awaited = table->ids;
    }
  };
  advance();

  v1::Update frame;
  RETURN_IF_ERROR(ReadHeader(*call_, frame, wait).status());
  uint32_t width = 0;  // Of the table's rows so far.
  while (true) {
    for (const v1::Slice& slice : frame.slices()) {
      if (slice.count() == 0) continue;
      ASSIGN_OR_RETURN(const RowSpan rows, decoder_.Decode(slice, call_->payload()));
      if (rows.form != form || rows.ids.size() > awaited.size() ||
          !std::ranges::equal(rows.ids, awaited.first(rows.ids.size()))) {
        return BrokenProtocol("a lookup has rows that were not asked for");
      }
      if (awaited.size() == table->ids.size()) width = rows.width;
      if (rows.width != width) return BrokenProtocol("a table's rows differ in width");
      RETURN_IF_ERROR(take(*table, rows));
      awaited = awaited.subspan(rows.ids.size());
      advance();
    }
    if (frame.last()) break;
    RETURN_IF_ERROR(call_->Read(frame, wait.deadline));
  }
  return awaited.empty() ? absl::OkStatus() : BrokenProtocol("a lookup lacks rows");
}

}  // namespace client
}  // namespace stepwell
