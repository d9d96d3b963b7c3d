#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "storage/recorder.h"

namespace stepwell::storage {

// Keeps copies of its records on the heap, for as long as it lives.
class MemoryRecorder : public Recorder {
 public:
  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override;
  absl::Status Remove(const std::string& key) override;

 protected:
  std::string format() const override { return "memory"; }
  absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& key) override;
  absl::StatusOr<std::unique_ptr<ItemReader>> LoadItems(const std::string& key) override;

 private:
  struct Contents;
  class Writer;
  class Reader;

  absl::Mutex mu_;
  std::map<std::string, std::shared_ptr<const Contents>> records_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::storage
