#include "server/catalog/catalog.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <span>
#include <string>

#include "base/errors.h"
#include "tests/server/catalog/memory_volume.h"
#include "tests/support/status_matchers.h"

namespace stepwell::server {
namespace {

// A lone server's catalog. A call that waits can run other calls from its waiter's report.
class LoneCatalog : public ::testing::Test {
 protected:
  // Model "m", with one parameter of one element.
  static v1::ImportRequest SmallModel() {
    v1::ImportRequest request;
    request.set_model("m");
    request.add_tensors()->set_name("w");
    request.mutable_tensors(0)->add_shape(1);
    request.mutable_job()->mutable_mode()->mutable_sync()->set_workers(2);
    v1::Optimizer& optimizer =
        *request.mutable_job()->mutable_hyperparameters()->mutable_optimizer();
    optimizer.mutable_sgd();
    optimizer.set_lr(1);
    return request;
  }

  static absl::Status SendOneValue(StagedValues& values) {
    const std::array<float, 1> value = {1};
    Slices slices;
    slices.Add()->set_count(1);
    Payload data;
    data.Append(std::as_bytes(std::span<const float>(value)));
    RETURN_IF_ERROR(values.Add(slices, data));
    return values.Finish();
  }

  MemoryVolume disk_;
  Observer observer_;
  const std::unique_ptr<Catalog> catalog_ =
      Catalog::Start(
          std::make_shared<Context>(*disk_.volume, ModelOptions{.manual = true}, observer_),
          /*link=*/nullptr)
          .value();
};

TEST_F(LoneCatalog, AModelWithAnInlineAttachmentCanBeHeldForABackup) {
  v1::ImportRequest request = SmallModel();
  v1::Attachment& attachment = *request.add_attachments();
  attachment.set_name("small");
  attachment.set_data("abc");
  attachment.set_size(3);
  ASSERT_OK(catalog_->Import(request, SendOneValue));
  ASSERT_OK_AND_ASSIGN(const auto model, catalog_->Find("m"));
  EXPECT_OK(model->Hold());
}

TEST_F(LoneCatalog, AnImportEndsTheWaitOfAWorkerThatCameBeforeIt) {
  v1::OpenRequest request;
  request.set_model("m");
  request.set_worker("0");
  request.mutable_mode()->mutable_sync()->set_workers(2);
  // A second import fails with AlreadyExists, and so ends a wait that the first did not.
  Waiter waiter(
      [&](const std::string& /*reason*/) { return catalog_->Import(SmallModel(), SendOneValue); });
  EXPECT_THAT(catalog_->Open(request, waiter, SendOneValue),
              testing::FailsWith(Unavailable.code, "imported"));

  ASSERT_OK_AND_ASSIGN(const auto opened, catalog_->Open(request, waiter, SendOneValue));
  EXPECT_TRUE(opened.resumed());
}

TEST_F(LoneCatalog, TheStatusNamesThePartThatAVersionWaitsFor) {
  v1::PublishRequest request;
  request.set_model("m");
  request.set_parts(2);
  std::string shown;
  Waiter waiter([&](const std::string& /*reason*/) {
    shown = catalog_->Status("m").models(0).waiting_for();
    return absl::CancelledError("the publisher has given up");
  });
  const auto no_values = [](StagedValues& /*values*/) { return absl::OkStatus(); };
  EXPECT_THAT(catalog_->Publish(request, no_values, waiter),
              testing::FailsWith(absl::StatusCode::kCancelled, "given up"));
  EXPECT_EQ(shown, "part 1 of 2 to be published");
  EXPECT_EQ(catalog_->Status("m").models(0).waiting_for(), "");
}

}  // namespace
}  // namespace stepwell::server
