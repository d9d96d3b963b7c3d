#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <memory>

#include "base/errors.h"
#include "server/catalog/catalog.h"
#include "tests/server/catalog/memory_volume.h"
#include "tests/support/status_matchers.h"

namespace stepwell::server {
namespace {

// A disk that is full once it has taken `writes` more.
storage::FaultyFileSystem::Hook FullAfter(int writes) {
  using enum storage::FaultyFileSystem::Operation;
  return [left = std::make_shared<int>(writes)](auto operation, const std::filesystem::path&) {
    const bool takes_room = operation == kCreate || operation == kWrite || operation == kResize ||
                            operation == kMakeDirectory;
    return takes_room && --*left < 0 ? ResourceExhausted("the disk is full") : absl::OkStatus();
  };
}

TEST(Restore, OneThatFailsLeavesNoCheckpointBehind) {
  MemoryVolume disk;
  Observer observer;
  const auto context =
      std::make_shared<Context>(*disk.volume, ModelOptions{.manual = true}, observer);
  ASSERT_OK_AND_ASSIGN(const auto catalog, Catalog::Start(context, /*link=*/nullptr));
  v1::ImportRequest empty;
  empty.set_model("m");
  empty.add_tensors()->set_name("nothing");
  empty.mutable_tensors(0)->add_shape(0);
  ASSERT_OK(catalog->Import(empty, [](StagedValues&) { return absl::OkStatus(); }));
  ASSERT_OK_AND_ASSIGN(const auto model, catalog->Find("m"));
  ASSERT_OK(model->CreateCheckpoint("kept", 0));
  const storage::ModelFolder folder(*disk.volume, model->id());

  // The disk fills at each of its writes in turn.
  int writes = 0;
  for (;; ++writes) {
    SCOPED_TRACE(writes);
    disk.files.SetHook(FullAfter(writes));
    const absl::Status status = model->Restore("kept", 0).status();
    if (status.ok()) break;
    ASSERT_EQ(status.code(), absl::StatusCode::kResourceExhausted) << status;
    ASSERT_EQ(folder.ListCheckpoints()->size(), 1);
    ASSERT_EQ(model->checkpoints().List().size(), 1);
    ASSERT_EQ(model->Status().generation(), model->id());
    ASSERT_LT(writes, 100);
  }
  EXPECT_GT(writes, 0);
  EXPECT_EQ(folder.ListCheckpoints()->size(), 2);

  disk.files.SetHook(nullptr);
  EXPECT_OK(model->job());
  EXPECT_GT(model->Status().generation(), model->id());
}

}  // namespace
}  // namespace stepwell::server
