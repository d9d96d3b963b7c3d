// A whole model on real RocksDB, whose disk fails at a seeded write and then loses power. Set
// POWER_CUTS for a longer run.

#include <gtest/gtest.h>
#include <spdlog/spdlog.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <random>

#include "base/locks.h"
#include "server/model/registry.h"
#include "tests/storage/rocks_fixture.h"

namespace stepwell::testing {
namespace {

using server::StagedValues;

// Step s takes 1 from `small`, from row s % kRows of `table` and, if s is even, from all of
// `large`, which is enough for a journal segment.
constexpr int64_t kRows = 5;
constexpr size_t kLargeElements = 40'000;

v1::ImportRequest CountingModel() {
  v1::ImportRequest request;
  request.set_model("m");
  const auto add = [&](const char* name, std::initializer_list<uint64_t> shape) {
    v1::Tensor* tensor = request.add_tensors();
    tensor->set_name(name);
    tensor->mutable_shape()->Add(shape.begin(), shape.end());
    return tensor;
  };
  add("small", {1});
  add("large", {kLargeElements});
  v1::Tensor* table = add("table", {0, 1});
  table->set_role(v1::ROLE_TABLE);
  table->set_device(v1::DEVICE_DISK);
  v1::Optimizer* optimizer = request.mutable_job()->mutable_hyperparameters()->mutable_optimizer();
  optimizer->set_lr(1);
  optimizer->mutable_sgd();
  return request;
}

absl::Status FillFor(int64_t step, StagedValues& values) {
  const float value = step == 0 ? 0 : 1;
  server::Slices slices;
  slices.Add()->add_floats(value);
  if (step % 2 == 0) {
    slices.Add()->set_index(1);
    slices[1].mutable_floats()->Resize(kLargeElements, value);
  }
  v1::Slice& rows = *slices.Add();
  rows.set_index(2);
  rows.set_count(1);
  rows.mutable_rows()->set_width(1);
  const int64_t id = step % kRows;
  Payload data(std::as_bytes(std::span(&id, 1)));
  data.Append(std::as_bytes(std::span(&value, 1)));
  return values.Add(slices, data);
}

// Returns the step that it is whole at.
int64_t ExpectWhole(const server::Reading& reading) {
  const auto step = static_cast<int64_t>(reading.header.version().step());
  ChunkSource& chunks = *reading.tensors.chunks;
  EXPECT_EQ(chunks.Next().value()->as<float>()[0], static_cast<float>(-step));
  const BufferRef large = chunks.Next().value();
  const int64_t even_steps = step / 2;
  EXPECT_EQ(std::ranges::count(large->as<float>(), static_cast<float>(-even_steps)),
            kLargeElements);
  std::array<float, kRows> rows{};
  while (const BufferRef buffer = chunks.NextRows().value()) {
    const auto batch = server::RowBatch::Parse(buffer).value();
    for (size_t i = 0; i < batch.size(); ++i) rows.at(batch.ids()[i]) += batch.row(i)[0];
  }
  for (int64_t earlier = 1; earlier <= step; ++earlier) ++rows.at(earlier % kRows);
  EXPECT_THAT(rows, ::testing::Each(0));
  return step;
}

class PowerLoss : public RocksFixture {
 protected:
  PowerLoss() {
    spdlog::set_level(spdlog::level::off);
    TurnOffDeadlockDetection();
    options_.manual = true;
  }

  // Checks what has survived, and then works until the disk fails.
  void LiveOnce(bool first) {
    const auto registry = server::Registry::Recover(volume(), options_, observer_);
    ASSERT_OK(registry);
    if (first) {
      ASSERT_OK((*registry)->Import(CountingModel(), std::bind_front(FillFor, 0)));
    }
    server::Model& model = *(*registry)->Find("m").value();
    v1::PullRequest pull;
    pull.set_rows(true);
    const int64_t step = ExpectWhole(model.Pull(pull, waiter_).value());
    ASSERT_THAT(step - acknowledged_, ::testing::AnyOf(0, 1));
    in_doubt_kept_ += step - std::exchange(acknowledged_, step);
    if (!checkpoint_.empty()) {
      pull.set_checkpoint(checkpoint_);
      ASSERT_EQ(std::to_string(ExpectWhole(model.Pull(pull, waiter_).value())), checkpoint_);
    }

    disk().Inject(random_() % 3 == 0 ? Fault::kFull : Fault::kSyncFails, "", random_() % 30);
    EXPECT_FALSE(Work(model).ok());
    disk().Inject(Fault::kSyncFails, "");  // So that closing saves nothing.
  }

  absl::Status Work(server::Model& model) {
    v1::OpenRequest open;
    open.set_worker("0");
    ASSIGN_OR_RETURN(const auto opened, model.Open(open, server::TensorList()));
    EXPECT_EQ(opened.cursor(), acknowledged_ == 0 ? "" : std::to_string(acknowledged_));
    for (uint64_t sequence = 1; sequence < 1000; ++sequence) {
      ASSIGN_OR_RETURN(auto values, model.BeginPush(opened.session()));
      RETURN_IF_ERROR(FillFor(acknowledged_ + 1, *values));
      v1::Push push;
      push.set_sequence(sequence);
      push.set_cursor(std::to_string(acknowledged_ + 1));
      RETURN_IF_ERROR(model.Push(opened.session(), push, std::move(values), waiter_).status());
      ++acknowledged_;
      if (random_() % 5 == 0) RETURN_IF_ERROR(model.Snapshot());
      if (random_() % 10 != 0) continue;
      RETURN_IF_ERROR(model.CreateCheckpoint(push.cursor(), 0).status());
      const std::string replaced = std::exchange(checkpoint_, push.cursor());
      if (!replaced.empty()) RETURN_IF_ERROR(model.DeleteCheckpoint(replaced));
    }
    return absl::OkStatus();
  }

  server::ModelOptions options_;
  server::Observer observer_;
  server::Waiter waiter_{[](const std::string& reason) { return absl::CancelledError(reason); }};
  std::mt19937 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  int64_t acknowledged_ = 0;
  int64_t in_doubt_kept_ = 0;
  std::string checkpoint_;  // The latest that was acknowledged, named for its step.
};

TEST_F(PowerLoss, NothingAcknowledgedIsLostAndNothingIsTorn) {
  const char* const wanted = std::getenv("POWER_CUTS");  // NOLINT(concurrency-mt-unsafe)
  const int cuts = wanted == nullptr ? 60 : std::stoi(wanted);
  for (int cut = 0; cut <= cuts; ++cut) {
    SCOPED_TRACE(cut);
    ASSERT_NO_FATAL_FAILURE(LiveOnce(/*first=*/cut == 0));
    Close();
    // Now and then it is only a restart, which finds the writes that were in doubt.
    if (random_() % 4 != 0) CutPower();
    disk().Heal();
    ASSERT_OK(Reopen());
  }
  std::cout << cuts << " failures, " << acknowledged_ << " steps, " << in_doubt_kept_
            << " of them in doubt\n";
  EXPECT_GT(acknowledged_, cuts);
}

}  // namespace
}  // namespace stepwell::testing
