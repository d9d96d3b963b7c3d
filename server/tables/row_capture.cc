#include "server/tables/row_capture.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"

namespace stepwell::server {
namespace {

absl::Status WriteChanges(const RowChanges& changes, storage::RowStore& store) {
  using Rows = std::span<const storage::RowStore::Row>;
  std::vector<storage::RowStore::Row> rows;
  for (const int64_t id : changes.erased) {
    rows.push_back({id, {}});
    if (rows.size() == 4096) RETURN_IF_ERROR(store.Write(std::exchange(rows, {})));
  }
  RETURN_IF_ERROR(store.Write(rows));

  RowPin& pin = *changes.pin;
  std::vector<std::byte> records;
  const auto split = [&]() -> Rows {
    rows.clear();
    for (size_t first = 0; first < records.size(); first += pin.record_bytes()) {
      const auto bytes = std::span(records).subspan(first, pin.record_bytes());
      const Record head = Record::HeadOf(bytes);
      rows.push_back({head.id, head.IsLive(0) ? bytes : bytes.first(0)});
    }
    return rows;
  };
  // Rows that a step has set aside are in no order. They go last unless it needs their memory,
  // since a large file on top of a small one would soon be compacted.
  const auto write_set_aside = [&](bool only_if_awaited) -> absl::Status {
    while (pin.TakeSetAside(records, only_if_awaited)) RETURN_IF_ERROR(store.Write(split()));
    return absl::OkStatus();
  };
  const std::vector<RowPin::Owed> sorted = pin.SortOwed();
  std::span<const RowPin::Owed> rest = sorted;
  RETURN_IF_ERROR(store.WriteSorted(changes.bytes, [&]() -> absl::StatusOr<Rows> {
    RETURN_IF_ERROR(write_set_aside(/*only_if_awaited=*/true));
    pin.TakeOwed(rest, records);
    return split();
  }));
  return write_set_aside(/*only_if_awaited=*/false);
}

}  // namespace

RowCapture::RowCapture(storage::RecordStore& records,
                       std::shared_ptr<storage::RowDatabase> database,
                       std::shared_ptr<storage::RowDatabase> replaced,
                       std::vector<std::shared_ptr<RowChanges>> changes)
    : records_(records),
      database_(std::move(database)),
      replaced_(std::move(replaced)),
      changes_(std::move(changes)) {
  for (const std::shared_ptr<RowChanges>& each : changes_) bytes_ += each->bytes;
}

absl::Status RowCapture::Save(const std::string& key, stored::Manifest& manifest) {
  replaced_.reset();
  manifest.clear_row_counts();
  absl::Status status;
  for (const std::shared_ptr<RowChanges>& each : changes_) {
    if (status.ok()) status = WriteChanges(*each, *database_->Store(each->store));
    (*manifest.mutable_row_counts())[each->store] = each->rows;
  }
  if (status.ok() && !changes_.empty()) status = records_.RecordRows(key, *database_);
  Finish(status.ok());
  return status;
}

void RowCapture::Finish(bool saved) {
  for (const std::shared_ptr<RowChanges>& each : std::exchange(changes_, {})) {
    each->pin->Release();
    each->saved = saved;
    each->done.Notify();
  }
  database_.reset();
}

}  // namespace stepwell::server
