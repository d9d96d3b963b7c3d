#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/partition/row_query.h"
#include "server/replica/context.h"
#include "server/tables/table_set.h"
#include "storage/volume/model_folder.h"

namespace stepwell::server {

// Keeps open the tables of the record in which a model's rows were last looked up, so that the next
// lookup there costs only its rows. Thread-safe; calls block.
class RecordTables {
 public:
  struct Opened {
    RowsOr LookUp(std::span<const RowRequest> requests, v1::Rows::Form form) const;

    uint64_t record = 0;
    v1::Version version;
    TensorListRef tensors;
    std::unique_ptr<const TableSet> tables;
  };

  // `folder` must outlive it, and all that it opens.
  RecordTables(Context& context, storage::ModelFolder& folder)
      : context_(context), folder_(folder) {}

  absl::StatusOr<std::shared_ptr<const Opened>> Open(uint64_t record);
  // Closes the tables, whose files would otherwise stay on disk after their record is removed.
  void Close();

 private:
  Context& context_;
  storage::ModelFolder& folder_;
  absl::Mutex mu_;
  std::shared_ptr<const Opened> latest_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
