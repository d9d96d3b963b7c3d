#include "tests/fakes/memory_row_store.h"

#include <map>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace stepwell::storage {
namespace {

using RowsById = std::map<uint64_t, std::vector<std::byte>>;

class CopiedRows final : public RowStore::View {
 public:
  explicit CopiedRows(RowsById rows) : rows_(std::move(rows)) {}

  absl::StatusOr<bool> Scan(uint64_t& position, size_t most,
                            absl::FunctionRef<void(RowStore::Bytes)> visit) const override {
    auto row = rows_.lower_bound(position);
    for (; row != rows_.end() && most > 0; ++row, --most) visit(row->second);
    if (row == rows_.end()) return false;
    position = row->first;
    return true;
  }

 private:
  const RowsById rows_;
};

class MemoryRowStore final : public RowStore {
 public:
  absl::Status Read(std::span<const int64_t> ids,
                    absl::FunctionRef<void(size_t, Bytes)> found) override {
    const absl::MutexLock lock(&mu_);
    for (size_t index = 0; index < ids.size(); ++index) {
      if (const auto row = rows_.find(ids[index]); row != rows_.end()) found(index, row->second);
    }
    return absl::OkStatus();
  }

  absl::Status Write(std::span<const Row> rows) override {
    const absl::MutexLock lock(&mu_);
    for (const auto& [id, bytes] : rows) {
      rows_[id].assign(bytes.begin(), bytes.end());
      if (bytes.empty()) rows_.erase(id);
    }
    return absl::OkStatus();
  }

  std::unique_ptr<View> Freeze() override {
    const absl::MutexLock lock(&mu_);
    return std::make_unique<CopiedRows>(rows_);
  }

 private:
  absl::Mutex mu_;
  RowsById rows_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

std::unique_ptr<RowStore> NewMemoryRowStore() { return std::make_unique<MemoryRowStore>(); }

}  // namespace stepwell::storage
