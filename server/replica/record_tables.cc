#include "server/replica/record_tables.h"

#include <utility>

#include "base/status_macros.h"
#include "server/replica/records.h"

namespace stepwell::server {

RowsOr RecordTables::Opened::LookUp(std::span<const RowRequest> requests,
                                    v1::Rows::Form form) const {
  return tables->LookUp(requests, {.form = form});  // They have no writer to keep out.
}

absl::StatusOr<std::shared_ptr<const RecordTables::Opened>> RecordTables::Open(uint64_t record) {
  {
    const absl::MutexLock lock(&mu_);
    if (latest_ && latest_->record == record) return latest_;
  }
  ASSIGN_OR_RETURN(const stored::Manifest manifest, DescribeRecord(context_, folder_, record));
  auto opened = std::make_shared<Opened>(Opened{.record = record});
  ASSIGN_OR_RETURN(opened->tensors, TensorList::Create(manifest.tensors()));
  opened->version = VersionOf(manifest.model(), *opened->tensors);
  ASSIGN_OR_RETURN(opened->tables,
                   TableSet::OpenRecord(context_.workspace.rows, folder_.records(),
                                        storage::ModelFolder::StateKey(record), manifest));
  std::shared_ptr<const Opened> replaced = opened;  // It is closed after the lock.
  const absl::MutexLock lock(&mu_);
  latest_.swap(replaced);
  return opened;
}

void RecordTables::Close() {
  std::shared_ptr<const Opened> closed;
  const absl::MutexLock lock(&mu_);
  latest_.swap(closed);
}

}  // namespace stepwell::server
