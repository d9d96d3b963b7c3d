#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "client/cpp/download.h"
#include "client/cpp/subject.h"
#include "stepwell/rows.h"
#include "tensor/cpu_device.h"

namespace stepwell {
inline namespace client {

// One table's rows at one step, as they stream in from all its shards in turn. It holds one frame
// for each shard. After a failure it is of no further use.
class TableScan {
 public:
  // One attempt. `wait` must outlive it, and may be renewed between calls.
  static absl::StatusOr<std::unique_ptr<TableScan>> Start(const Connection& connection,
                                                          const Subject& subject,
                                                          const std::string& table,
                                                          const ScanOptions& options, Wait& wait);

  const v1::Tensor& table() const { return download_->header().table(); }
  const v1::Version& version() const { return download_->header().version(); }

  // Rows in FORM_VALUES or, with `since`, deleted ids in FORM_IDS. They are valid until the next
  // call. Empty at the end, and from then on. Blocks.
  absl::StatusOr<std::optional<RowSpan>> Next();

 private:
  CpuDevice device_;
  std::unique_ptr<Download> download_;
};

}  // namespace client
}  // namespace stepwell
