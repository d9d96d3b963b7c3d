// Every kind of call on one catalog at once. It matters most under ThreadSanitizer.

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "server/catalog/catalog.h"
#include "storage/rocksdb/rocks_stores.h"
#include "tests/server/catalog/memory_volume.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::server {
namespace {

// Every gradient is -1 and the rate is 1, so at step n every value, dense or in a row, is n.
constexpr uint64_t kSteps = 30;
constexpr uint32_t kWorkers = 2;
constexpr size_t kElements = 3 * kChunkElements;  // Enough for the compute pool.
constexpr size_t kRows = 100;

v1::ImportRequest NewModel(const std::string& name) {
  v1::ImportRequest request;
  request.set_model(name);
  v1::Tensor& dense = *request.add_tensors();
  dense.set_name("dense");
  dense.add_shape(kElements);
  v1::Tensor& table = *request.add_tensors();
  table.set_name("table");
  table.add_shape(0);
  table.add_shape(1);
  table.set_role(v1::ROLE_TABLE);
  table.set_device(v1::DEVICE_DISK);
  table.mutable_table();
  v1::Job& job = *request.mutable_job();
  job.mutable_mode()->mutable_sync()->set_workers(kWorkers);
  job.mutable_hyperparameters()->mutable_optimizer()->mutable_sgd();
  job.mutable_hyperparameters()->mutable_optimizer()->set_lr(1);
  return request;
}

std::vector<int64_t> RowIds() {
  std::vector<int64_t> ids(kRows);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

absl::Status Fill(StagedValues& values, float value) {
  const std::vector floats(kElements, value);
  const std::vector<int64_t> ids = RowIds();
  Slices slices;
  slices.Add()->set_count(kElements);
  v1::Slice& rows = *slices.Add();
  rows.set_index(1);
  rows.set_count(kRows);
  rows.mutable_rows()->set_width(1);
  Payload data;
  data.Append(std::as_bytes(std::span(floats)));
  data.Append(std::as_bytes(std::span(ids)));
  data.Append(std::as_bytes(std::span(floats).first(kRows)));
  return values.Add(slices, data);
}

// Reads an update to its end, and fails unless all of it is of the step that it names.
absl::Status CheckWhole(absl::StatusOr<Reading> reading) {
  RETURN_IF_ERROR(reading.status());
  const auto step = static_cast<float>(reading->header.version().step());
  const auto check = [step](std::span<const float> values) {
    const bool whole = std::ranges::all_of(values, [step](float value) { return value == step; });
    return whole ? absl::OkStatus() : StateLost("a value is not of step ", step);
  };
  const PinnedTensors& tensors = reading->tensors;
  for (const uint32_t index : tensors.included) {
    for (size_t i = 0; i < ChunkCount(tensors.list->elements(index)); ++i) {
      ASSIGN_OR_RETURN(const BufferRef chunk, tensors.chunks->Next());
      RETURN_IF_ERROR(check(chunk->as<float>()));
    }
  }
  while (tensors.with_rows) {
    ASSIGN_OR_RETURN(const BufferRef buffer, tensors.chunks->NextRows());
    if (!buffer) break;
    ASSIGN_OR_RETURN(const RowBatch batch, RowBatch::Parse(buffer));
    for (size_t i = 0; i < batch.size(); ++i) RETURN_IF_ERROR(check(batch.row(i)));
  }
  return absl::OkStatus();
}

// A model that leaves memory ends its readers' leases, and a client then reads again.
absl::Status UnlessCutShort(const absl::Status& status) {
  return absl::IsUnavailable(status) ? absl::OkStatus() : status;
}

// A job that leaves memory turns calls away, and a client then repeats them.
template <typename Call>
auto OnJob(Model& model, Call call) -> decltype(call(**model.job())) {
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  while (true) {
    ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, model.job());
    auto result = call(*job);
    if (!absl::IsUnavailable(testing::StatusOf(result)) || absl::Now() > deadline) return result;
  }
}

Waiter Patient() {
  return Waiter([deadline = absl::Now() + absl::Minutes(1)](const std::string& reason) {
    return absl::Now() < deadline ? absl::OkStatus() : Timeout(reason);
  });
}

absl::Status PullWhole(Model& model, const std::string& checkpoint = "") {
  v1::PullRequest request;
  request.set_rows(true);
  request.set_checkpoint(checkpoint);
  Waiter waiter = Patient();
  if (!checkpoint.empty()) return CheckWhole(model.checkpoints().Read(request));
  return CheckWhole(OnJob(model, [&](Job& job) { return job.Pull(request, waiter); }));
}

absl::Status LookUpWhole(Model& model) {
  const std::vector<int64_t> ids = RowIds();
  Slices slices;
  v1::Slice& slice = *slices.Add();
  slice.set_name("table");
  slice.set_count(kRows);
  slice.mutable_rows()->set_form(v1::Rows::FORM_IDS);
  Payload data;
  data.Append(std::as_bytes(std::span(ids)));
  MemoryBudget budget(uint64_t{1} << 20);
  RowQuery query(budget);
  RETURN_IF_ERROR(query.Add(slices, data));
  return CheckWhole(OnJob(model, [&](Job& job) { return job.LookUp({}, query); }));
}

absl::Status Train(Model& model, uint32_t rank) {
  v1::OpenRequest request;
  request.set_worker(std::to_string(rank));
  ASSIGN_OR_RETURN(const auto opened,
                   OnJob(model, [&](Job& job) { return job.Open(request, TensorList()); }));
  for (uint64_t step = 0; step < kSteps; ++step) {
    v1::Push push;
    push.set_sequence(step + 1);
    push.set_weight(1);
    push.mutable_held()->set_generation(opened.session().generation());
    push.mutable_held()->set_step(step);
    const auto send = [&](Job& job) -> absl::StatusOr<Reading> {
      ASSIGN_OR_RETURN(auto values, job.BeginPush(opened.session()));
      RETURN_IF_ERROR(Fill(*values, -1));
      Waiter waiter = Patient();
      return model.Push(opened.session(), push, std::move(values), waiter);
    };
    ASSIGN_OR_RETURN(Reading update, OnJob(model, send));
    RETURN_IF_ERROR(UnlessCutShort(CheckWhole(std::move(update))));
  }
  return OnJob(model, [&](Job& job) { return job.Close(opened.session()); });
}

absl::StatusOr<std::shared_ptr<Model>> Create(Catalog& catalog, const std::string& name) {
  RETURN_IF_ERROR(catalog.Import(NewModel(name), [](auto& values) { return Fill(values, 0); }));
  return catalog.Find(name);
}

absl::Status CheckpointAndRead(Model& model) {
  RETURN_IF_ERROR(model.CreateCheckpoint("kept", 0).status());
  RETURN_IF_ERROR(PullWhole(model, "kept"));
  return model.DeleteCheckpoint("kept");
}

absl::Status CreateRestoreAndDelete(Catalog& catalog) {
  ASSIGN_OR_RETURN(const auto model, Create(catalog, "brief"));
  RETURN_IF_ERROR(model->CreateCheckpoint("kept", 0).status());
  RETURN_IF_ERROR(model->Restore("kept", 0).status());
  v1::DeleteRequest removal;
  removal.set_model("brief");
  return catalog.Delete(removal);
}

absl::Status ReadIfThere(Catalog& catalog) {
  const auto model = catalog.Find("brief");
  const absl::Status status = model.ok() ? PullWhole(**model) : model.status();
  return absl::IsNotFound(status) ? absl::OkStatus() : UnlessCutShort(status);
}

absl::Status Describe(const Catalog& catalog) {
  const bool listed = catalog.Status("m").models_size() == 1 && !catalog.Survey().models.empty();
  return listed ? absl::OkStatus() : NotFound("the model is not listed");
}

void TrainAmidEveryOtherCall(storage::Volume& volume) {
  const testing::TempDir scratch;
  Observer observer;
  const ModelOptions options{.snapshot_every = absl::ZeroDuration(),
                             .checkpoint_every = absl::Milliseconds(100),
                             .threads = 2,
                             .scratch_dir = scratch.path(),
                             .idle_after = absl::ZeroDuration()};
  const auto context = std::make_shared<Context>(volume, options, observer);
  ASSERT_OK_AND_ASSIGN(const auto catalog, Catalog::Start(context, /*link=*/nullptr));
  ASSERT_OK_AND_ASSIGN(const auto model, Create(*catalog, "m"));

  const std::vector<std::function<absl::Status()>> chores = {
      [&] { return UnlessCutShort(PullWhole(*model)); },
      [&] { return LookUpWhole(*model); },
      [&] { return CheckpointAndRead(*model); },
      [&] { return model->Snapshot(); },
      [&] { return model->UnloadIfIdle() ? LookUpWhole(*model) : absl::OkStatus(); },
      [&] { return CreateRestoreAndDelete(*catalog); },
      [&] { return ReadIfThere(*catalog); },
      [&] { return Describe(*catalog); }};
  std::atomic<uint32_t> training = kWorkers;
  std::vector<std::thread> threads;
  threads.reserve(chores.size() + kWorkers);
  for (const auto& chore : chores) {
    threads.emplace_back([&] {
      do {
        ASSERT_OK(chore());
        absl::SleepFor(absl::Milliseconds(5));
      } while (training > 0);
    });
  }
  for (uint32_t rank = 0; rank < kWorkers; ++rank) {
    threads.emplace_back([&, rank] {
      EXPECT_OK(Train(*model, rank));
      --training;
    });
  }
  for (std::thread& thread : threads) thread.join();

  EXPECT_OK(PullWhole(*model));
  EXPECT_EQ(model->Status().step(), kSteps);
  EXPECT_OK(catalog->Stop());
}

// RocksDB's locks order many things by chance, so a race can show here alone.
TEST(Threads, EveryReadIsOfOneStepOnAVolumeInMemory) {
  const MemoryVolume disk;
  TrainAmidEveryOtherCall(*disk.volume);
}

TEST(Threads, EveryReadIsOfOneStepOnRocksDb) {
  const testing::TempDir directory;
  const auto files = storage::NewPosixFileSystem();
  const auto stores = storage::NewRocksStores();
  ASSERT_OK_AND_ASSIGN(const auto volume, storage::Volume::Open(*files, *stores, directory.path()));
  TrainAmidEveryOtherCall(*volume);
}

}  // namespace
}  // namespace stepwell::server
