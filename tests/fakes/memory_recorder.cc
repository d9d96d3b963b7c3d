#include "tests/fakes/memory_recorder.h"

#include <utility>

#include "base/errors.h"
#include "base/text.h"

namespace stepwell::storage {

struct MemoryRecorder::Contents {
  stored::Manifest manifest;
  std::vector<std::vector<std::byte>> items;
};

class MemoryRecorder::Writer final : public ItemWriter {
 public:
  Writer(MemoryRecorder& recorder, std::string key) : recorder_(recorder), key_(std::move(key)) {}

  absl::Status Append(std::span<const std::byte> item) override {
    contents_.items.emplace_back(item.begin(), item.end());
    return absl::OkStatus();
  }

  absl::Status Commit(const stored::Manifest& manifest) override {
    contents_.manifest = manifest;
    const absl::MutexLock lock(&recorder_.mu_);
    recorder_.records_[key_] = std::make_shared<const Contents>(std::move(contents_));
    return absl::OkStatus();
  }

 private:
  MemoryRecorder& recorder_;
  const std::string key_;
  Contents contents_;
};

class MemoryRecorder::Reader final : public ItemReader {
 public:
  explicit Reader(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  const stored::Manifest& manifest() const override { return contents_->manifest; }

  absl::StatusOr<std::span<const std::byte>> Next() override {
    if (next_ == contents_->items.size()) return StateLost("item ", next_, " is missing");
    return contents_->items[next_++];
  }

 private:
  const std::shared_ptr<const Contents> contents_;
  size_t next_ = 0;
};

absl::StatusOr<std::vector<std::string>> MemoryRecorder::List(const std::string& prefix) {
  const absl::MutexLock lock(&mu_);
  std::vector<std::string> keys;
  for (const auto& [key, contents] : records_) {
    if (key.starts_with(prefix)) keys.push_back(key);
  }
  return keys;
}

absl::Status MemoryRecorder::Remove(const std::string& key) {
  const absl::MutexLock lock(&mu_);
  if (records_.erase(key) == 0) return NotFound("record ", Quoted(key), ": not found");
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Recorder::ItemWriter>> MemoryRecorder::SaveItems(
    const std::string& key) {
  return std::make_unique<Writer>(*this, key);
}

absl::StatusOr<std::unique_ptr<Recorder::ItemReader>> MemoryRecorder::LoadItems(
    const std::string& key) {
  const absl::MutexLock lock(&mu_);
  const auto record = records_.find(key);
  if (record == records_.end()) return NotFound("not found");
  return std::make_unique<Reader>(record->second);
}

}  // namespace stepwell::storage
