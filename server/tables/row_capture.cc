#include "server/tables/row_capture.h"

#include <utility>

#include "base/status_macros.h"

namespace stepwell::server {

RowCapture::RowCapture(storage::RecordStore& records, Contents contents)
    : records_(records), contents_(std::move(contents)) {
  for (const std::shared_ptr<RowChanges>& each : contents_.changes) {
    bytes_ += each->bytes + (contents_.compact ? each->all_bytes : 0);
  }
}

absl::Status RowCapture::Save(const std::string& key, stored::Manifest& manifest) {
  contents_.replaced.reset();
  manifest.clear_row_counts();
  for (const std::shared_ptr<RowChanges>& each : contents_.changes) {
    if (each->rows > 0) (*manifest.mutable_row_counts())[each->store] = each->rows;
  }
  *manifest.mutable_tables() = {contents_.tables.begin(), contents_.tables.end()};
  absl::Status status = contents_.changes.empty() ? absl::OkStatus() : Write(key);
  Finish(status.ok());
  return status;
}

absl::Status RowCapture::Write(const std::string& key) {
  storage::RowDatabase& database = *contents_.database;
  for (const uint32_t store : contents_.discarded) RETURN_IF_ERROR(database.Discard(store));
  for (const std::shared_ptr<RowChanges>& each : contents_.changes) {
    const std::unique_ptr<storage::RowStore> store = database.Store(each->store);
    RETURN_IF_ERROR(store->Erase(each->erased));
    RETURN_IF_ERROR(each->pin->WriteTo(*store, each->bytes));
  }
  if (contents_.compact) RETURN_IF_ERROR(database.Compact());
  return records_.RecordRows(key, database);
}

void RowCapture::Finish(bool saved) {
  for (const std::shared_ptr<RowChanges>& each : std::exchange(contents_.changes, {})) {
    each->pin->Release();
    each->saved = saved;
    each->done.Notify();
  }
  contents_.database.reset();
}

}  // namespace stepwell::server
