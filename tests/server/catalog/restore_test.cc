#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <utility>

#include "base/errors.h"
#include "server/catalog/catalog.h"
#include "tests/fakes/memory_volume.h"
#include "tests/support/status_matchers.h"

namespace stepwell::server {
namespace {

// Like a disk with room for the checkpoint that a restore saves, and then none for its snapshot.
class NearlyFullRecorder final : public storage::MemoryRecorder {
 public:
  explicit NearlyFullRecorder(const bool& full) : full_(full) {}

 private:
  absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& key) override {
    if (full_ && key.starts_with("snapshot/")) return ResourceExhausted("the disk is full");
    return MemoryRecorder::SaveItems(key);
  }

  const bool& full_;
};

TEST(Restore, OneThatFailsLeavesNoCheckpointBehind) {
  bool full = false;
  const auto volume = storage::NewMemoryVolume(std::make_unique<NearlyFullRecorder>(full));
  Observer observer;
  const ModelOptions options;
  ASSERT_OK_AND_ASSIGN(const auto catalog, Catalog::Recover(*volume, options, observer));
  v1::ImportRequest empty;
  empty.set_model("m");
  empty.add_tensors()->set_name("nothing");
  empty.mutable_tensors(0)->add_shape(0);
  ASSERT_OK(catalog->Import(empty, [](StagedValues&) { return absl::OkStatus(); }));
  ASSERT_OK_AND_ASSIGN(const auto model, catalog->Find("m"));
  ASSERT_OK(model->CreateCheckpoint("kept", 0));

  full = true;
  EXPECT_EQ(model->Restore("kept", 0).status().code(), absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(volume->recorder().List("checkpoint/")->size(), 1);

  full = false;
  EXPECT_OK(model->Restore("kept", 0));
  EXPECT_EQ(volume->recorder().List("checkpoint/")->size(), 2);
}

}  // namespace
}  // namespace stepwell::server
