#include "storage/rocksdb/latest_change.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "absl/strings/numbers.h"
#include "storage/row_store.h"

namespace stepwell::storage {
namespace {

constexpr const char* kLatestChange = "stepwell.latest-change";

class LatestChange final : public rocksdb::TablePropertiesCollector {
 public:
  rocksdb::Status AddUserKey(const rocksdb::Slice& /*key*/, const rocksdb::Slice& row,
                             rocksdb::EntryType type, rocksdb::SequenceNumber /*sequence*/,
                             uint64_t /*file_size*/) override {
    int64_t changed = INT64_MAX;
    if (type == rocksdb::kEntryPut && row.size() >= RowStore::kChangedOffset + sizeof(changed)) {
      std::memcpy(&changed, row.data() + RowStore::kChangedOffset, sizeof(changed));
    }
    latest_ = std::max(latest_, changed);
    return rocksdb::Status::OK();
  }

  rocksdb::Status Finish(rocksdb::UserCollectedProperties* properties) override {
    properties->merge(GetReadableProperties());
    return rocksdb::Status::OK();
  }

  rocksdb::UserCollectedProperties GetReadableProperties() const override {
    return {{kLatestChange, std::to_string(latest_)}};
  }

  const char* Name() const override { return kLatestChange; }

 private:
  int64_t latest_ = 0;
};

class LatestChanges final : public rocksdb::TablePropertiesCollectorFactory {
 public:
  rocksdb::TablePropertiesCollector* CreateTablePropertiesCollector(Context /*context*/) override {
    return new LatestChange();
  }

  const char* Name() const override { return kLatestChange; }
};

}  // namespace

std::shared_ptr<rocksdb::TablePropertiesCollectorFactory> NoteLatestChanges() {
  return std::make_shared<LatestChanges>();
}

int64_t LatestChangeIn(const rocksdb::TableProperties& file) {
  const auto noted = file.user_collected_properties.find(kLatestChange);
  int64_t latest = 0;
  const bool known =
      noted != file.user_collected_properties.end() && absl::SimpleAtoi(noted->second, &latest);
  return known ? latest : INT64_MAX;
}

}  // namespace stepwell::storage
