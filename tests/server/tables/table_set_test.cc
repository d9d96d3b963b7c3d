// A table against a plain map, under seeded steps, writes, lookups, captures and slow readers.

#include "server/tables/table_set.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <map>
#include <random>
#include <set>
#include <tuple>

#include "base/errors.h"
#include "base/status_macros.h"
#include "storage/rocksdb/rocks_stores.h"
#include "tensor/cpu_device.h"
#include "tests/fakes/memory_record_store.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::server {
namespace {

constexpr uint32_t kDim = 1001;  // About 60 rows to a page, so that a small cache overflows.

// A row's first value and its step, or a count of sightings and its step.
using Entries = std::map<int64_t, std::pair<float, int64_t>>;

// What the table should hold, if each step adds its gradient.
struct Reference {
  void Step(const std::set<int64_t>& ids, float gradient) {
    ++now;
    for (const int64_t id : ids) {
      if (!rows.contains(id)) {
        sightings[id] = {sightings[id].first + 1, now};
        if (sightings[id].first < static_cast<float>(admit_after)) continue;
        sightings.erase(id);
      }
      rows[id] = {rows[id].first + gradient, now};
    }
    const auto expired = [&](const auto& entry) {
      return expire_after > 0 && now - entry.second.second >= expire_after;
    };
    std::erase_if(rows, expired);
    std::erase_if(sightings, expired);
  }

  int64_t admit_after;
  int64_t expire_after;
  int64_t now = 0;
  Entries rows;
  Entries sightings;
};

// Reads a pin a batch at a time.
struct SlowReader {
  // Returns whether there is more.
  bool ReadOne() {
    const BufferRef buffer = source->NextRows().value();
    if (!buffer) return false;
    const RowBatch batch = RowBatch::Parse(buffer).value();
    Entries& entries = batch.shape().form == v1::Rows::FORM_RECORDS ? rows : sightings;
    for (size_t i = 0; i < batch.size(); ++i) {
      EXPECT_TRUE(entries.try_emplace(batch.ids()[i], batch.row(i)[0], batch.steps()[i]).second);
    }
    return true;
  }

  std::unique_ptr<ChunkSource> source;
  Reference expected;
  Entries rows;
  Entries sightings;
};

class Tables : public ::testing::TestWithParam<std::tuple<v1::Device, int, int>> {
 protected:
  Tables() {
    spec_.set_name("t");
    spec_.set_role(v1::ROLE_TABLE);
    spec_.add_shape(0);
    spec_.add_shape(kDim);
    spec_.set_device(std::get<0>(GetParam()));
    spec_.mutable_table()->set_admit_after(reference_.admit_after);
    spec_.mutable_table()->set_expire_after(reference_.expire_after);
    spec_.mutable_table()->set_cache_bytes(1);
    Reopen();
  }

  // Starts again from the latest record, if there is one.
  void Reopen() {
    tables_ = std::make_unique<TableSet>(space_, *records_);
    if (key_.empty()) return tables_->Add(0, spec_, reference_.now, /*earliest_since=*/0);
    ASSERT_OK(tables_->Open(key_, records_->Describe(key_).value(), budget_.limit()));
    tables_->EndRecovery();
  }

  void UseMemoryStores() {
    tables_.reset();
    records_ = memory_.Open("model");
    Reopen();
  }

  absl::Status Save(RowCapture& capture, const std::string& key, int64_t step) {
    struct NoChunks final : ChunkSource {
      absl::StatusOr<BufferRef> Next() override { return absl::InternalError("no chunks"); }
    } none;
    stored::Manifest manifest;
    *manifest.add_tensors() = spec_;
    manifest.mutable_model()->mutable_rounds()->set_step(step);
    RETURN_IF_ERROR(capture.Save(key, manifest));
    return records_->Record(key, manifest, none);
  }

  absl::Status Snapshot(const std::string& key) {
    RETURN_IF_ERROR(Save(*tables_->Capture(), key, reference_.now));
    key_ = key;
    return absl::OkStatus();
  }

  void ExpectRecord(const std::string& key, const Reference& expected) {
    const stored::Manifest manifest = records_->Describe(key).value();
    const auto recorded = TableSet::OpenRecord(space_, *records_, key, manifest).value();
    SlowReader reader{recorded->PinAfter(nullptr)};
    while (reader.ReadOne()) {
    }
    EXPECT_EQ(reader.rows, expected.rows);
    EXPECT_EQ(reader.sightings, expected.sightings);
  }

  void ChangeSomething(int turn) {
    const std::set<int64_t> ids = SomeIds(-100);
    const size_t choice = random_() % 14;
    if (choice < 10) Step(ids, static_cast<float>(turn));
    if (choice == 10) Write(ids, v1::Rows::FORM_VALUES);
    if (choice == 11) Write(ids, v1::Rows::FORM_IDS);
    if (choice == 12) {  // It is never applied.
      ASSERT_OK(
          tables_->PrepareStep(std::array{BatchOf(ids, v1::Rows::FORM_VALUES)}, reference_.now));
      tables_->Settle();
    }
  }

  static std::set<int64_t> Range(int64_t first, int64_t count) {
    std::set<int64_t> ids;
    while (count > 0) ids.insert(first + --count);
    return ids;
  }

  std::set<int64_t> SomeIds(int64_t from) {
    std::set<int64_t> ids;
    for (size_t count = random_() % 50; count > 0; --count) {
      ids.insert(from + static_cast<int64_t>(random_() % (1 + random_() % 400)));
    }
    return ids;
  }

  RowBatch BatchOf(const std::set<int64_t>& ids, v1::Rows::Form form, float value = 0) {
    const uint32_t width = form == v1::Rows::FORM_IDS ? 0 : kDim;
    RowBatch batch(device_, {0, form, width, static_cast<uint32_t>(ids.size())});
    std::ranges::copy(ids, batch.ids().begin());
    std::ranges::fill(batch.floats(), value);
    return batch;
  }

  static bool AddGradients(uint32_t /*table*/, optim::Chunk& rows,
                           std::span<const float> gradients) {
    for (size_t i = 0; i < gradients.size(); i += kDim) rows.values->as<float>()[i] += gradients[i];
    return true;
  }

  absl::Status TryStep(const std::set<int64_t>& ids, float gradient) {
    const std::array gradients{BatchOf(ids, v1::Rows::FORM_VALUES, gradient)};
    RETURN_IF_ERROR(tables_->PrepareStep(gradients, reference_.now));
    EXPECT_TRUE(tables_->Apply(AddGradients, {}));
    reference_.Step(ids, gradient);
    return absl::OkStatus();
  }

  void Step(const std::set<int64_t>& ids, float gradient) { ASSERT_OK(TryStep(ids, gradient)); }

  void Write(const std::set<int64_t>& ids, v1::Rows::Form form) {
    ASSERT_OK(tables_->PrepareWrite(std::array{BatchOf(ids, form, 1000)}, reference_.now));
    ASSERT_TRUE(tables_->Apply(AddGradients, {}));
    for (const int64_t id : ids) {
      reference_.sightings.erase(id);
      reference_.rows[id] = {1000, reference_.now};
      if (form == v1::Rows::FORM_IDS) reference_.rows.erase(id);
    }
  }

  // If it is the live set, every other lookup first brings its rows into the cache.
  void ExpectLookUp(TableSet& tables, const std::set<int64_t>& ids) {
    const std::vector<int64_t> all(ids.begin(), ids.end());
    if (&tables == tables_.get() && random_() % 2 == 0) tables.Warm(std::array{RowRequest{0, all}});
    ExpectRows(tables, all, reference_);
  }

  static void ExpectRows(const TableSet& tables, const std::vector<int64_t>& ids,
                         const Reference& expected, bool before = false) {
    const absl::ReaderMutexLock lock(&tables.readers());
    const auto found = tables.LookUp(std::array{RowRequest{0, ids}},
                                     {.form = v1::Rows::FORM_RECORDS, .before = before});
    ASSERT_OK(found);
    for (size_t i = 0; i < ids.size(); ++i) {
      const auto row = expected.rows.find(ids[i]);
      ASSERT_EQ(std::pair(found->front().row(i)[0], found->front().steps()[i]),
                row == expected.rows.end() ? std::pair(0.F, kNeverTouched) : row->second);
    }
  }

  testing::TempDir directory_;
  std::unique_ptr<storage::RecordStores> rocks_ = storage::NewRocksStores();
  storage::MemoryRecordStores memory_;
  std::unique_ptr<storage::RecordStore> records_ = rocks_->Open(directory_.path());
  std::string key_;
  MemoryBudget budget_{32 << 20};
  CpuDevice device_;
  RowSpace space_{budget_, device_, [](size_t count, auto work) {
                    while (count > 0) work(--count);
                  }};
  std::unique_ptr<TableSet> tables_;
  v1::Tensor spec_;
  Reference reference_{std::get<1>(GetParam()), std::get<2>(GetParam())};
  std::mt19937 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
};

TEST_P(Tables, LookupsAndSlowReadersSeeExactlyOneStep) {
  std::vector<SlowReader> readers;
  size_t finished = 0;
  for (int turn = 1; turn <= 600; ++turn) {
    ChangeSomething(turn);
    if (random_() % 20 == 0) readers.push_back({tables_->PinAfter(nullptr), reference_});
    ExpectLookUp(*tables_, SomeIds(-100));
    std::erase_if(readers, [&](SlowReader& reader) {
      if (random_() % 2 == 0 || reader.ReadOne()) return false;
      EXPECT_EQ(reader.rows, reader.expected.rows);
      EXPECT_EQ(reader.sightings, reader.expected.sightings);
      ++finished;
      return true;
    });
  }
  EXPECT_GT(finished, 10);
  EXPECT_EQ(tables_->Status()[0].cache_misses() > 1000, spec_.device() == v1::DEVICE_DISK);
  if (reference_.expire_after == 0) {
    EXPECT_EQ(tables_->Status()[0].rows(), reference_.rows.size());
  }
}

TEST_P(Tables, RowsThatCannotBeWrittenBackAreKept) {
  UseMemoryStores();
  int refused = 0;
  for (int turn = 0; turn < 40; ++turn) {
    for (int step = 0; step < 3; ++step) Step(SomeIds(0), 1);
    memory_.SetWriteHook([](uint64_t) { return Unavailable("the disk is full"); });
    for (int step = 0; step < 4; ++step) {
      ExpectLookUp(*tables_, SomeIds(0));  // Which needs no room.
      const absl::Status status = TryStep(SomeIds(0), 1);
      if (status.ok()) continue;
      EXPECT_THAT(status, testing::FailsWith(Unavailable.code, "the disk is full"));
      ++refused;
    }
    memory_.SetWriteHook(nullptr);
    for (int lookup = 0; lookup < 3; ++lookup) ExpectLookUp(*tables_, SomeIds(0));
  }
  EXPECT_EQ(refused > 0, spec_.device() == v1::DEVICE_DISK);
}

TEST_P(Tables, ARecordHasTheRowsOfItsCaptureWhateverRacesIt) {
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    if (round == 30) {  // Only these can be made to fail halfway.
      key_.clear();
      reference_ = {reference_.admit_after, reference_.expire_after};
      UseMemoryStores();
    }
    const std::string key = std::to_string(round);
    const Reference captured = reference_;
    const bool dropped = random_() % 5 == 0;
    std::future<absl::Status> saved =
        std::async(std::launch::async, [&, capture = tables_->Capture(),
                                        delay = absl::Milliseconds(random_() % 8),
                                        spared = random_() % 8]() mutable {
          absl::SleepFor(delay);
          const std::unique_ptr<RowCapture> own = std::move(capture);
          thread_local size_t writes = 0;  // Of this thread alone, so evictions do not fail.
          writes = spared + 1;
          memory_.SetWriteHook([](uint64_t) {
            return writes > 0 && --writes == 0 ? Unavailable("injected") : absl::OkStatus();
          });
          return dropped ? absl::CancelledError() : Save(*own, key, captured.now);
        });
    SlowReader reader{tables_->PinAfter(nullptr)};
    for (int turn = 0; turn < 8; ++turn) {
      ChangeSomething(turn);
      ExpectLookUp(*tables_, SomeIds(-100));
    }
    while (reader.ReadOne()) {
    }
    ASSERT_EQ(reader.rows, captured.rows);
    const bool reopen = !dropped && round < 30 && random_() % 3 == 0;
    if (reopen) tables_.reset();
    const absl::Status status = saved.get();
    ASSERT_TRUE(status.ok() || dropped || status.message().find("injected") != std::string::npos)
        << status;
    if (!status.ok()) continue;
    ExpectRecord(key_ = key, captured);
    if (reopen || random_() % 4 == 0) {
      reference_ = captured;
      Reopen();
    }
    if (reference_.expire_after == 0) {
      ASSERT_EQ(tables_->Status()[0].rows(), reference_.rows.size());
    }
  }
}

TEST_P(Tables, ASecondSnapshotWritesOnlyWhatHasChanged) {
  UseMemoryStores();
  for (int64_t first = 0; first < 2000; first += 50) Write(Range(first, 50), v1::Rows::FORM_VALUES);
  ASSERT_OK(Snapshot("1"));
  EXPECT_EQ(tables_->unsaved_bytes(), 0);
  Reopen();
  std::atomic<uint64_t> written = 0;
  memory_.SetWriteHook([&](uint64_t bytes) {
    written += bytes;
    return absl::OkStatus();
  });
  Step({3, 1500}, 1);
  Write({7}, v1::Rows::FORM_IDS);
  const uint64_t expected = tables_->Capture()->bytes();

  EXPECT_EQ(tables_->unsaved_bytes(), expected);
  ASSERT_OK(Snapshot("2"));
  EXPECT_LT(written, 3 * kDim * sizeof(float));
  EXPECT_LT(expected, 4 * kDim * sizeof(float));
  ExpectRecord("2", reference_);
}

// Memory is too short to set all of them aside, so the step waits for the capture.
TEST_P(Tables, ManyRowsAreSavedWhileAllOfThemChange) {
  const auto change_all = [&](float gradient) {
    for (int64_t first = -3000; first < 3000; first += 600) Step(Range(first, 600), gradient);
  };
  for (int64_t first = -3000; first < 3000; first += 600)
    Write(Range(first, 600), v1::Rows::FORM_VALUES);
  for (const std::string key : {"1", "2", "3"}) {
    const Reference captured = reference_;
    const std::unique_ptr<RowCapture> capture = tables_->Capture();
    auto saved = std::async(std::launch::async, [&] { return Save(*capture, key, captured.now); });
    change_all(1);
    ASSERT_OK(saved.get());
    ExpectRecord(key, captured);
    Write(Range(-3000, 10), v1::Rows::FORM_IDS);
    if (tables_->in_memory()) {
      EXPECT_LT(rocks_->Stats().table_bytes, tables_->Status()[0].bytes() * 3 / 2);
    }
  }
}

TEST_P(Tables, ARecordIsLookedUpBesideTheLiveSetAndItsOwnRemoval) {
  for (int turn = 0; turn < 60; ++turn) ChangeSomething(turn);
  ASSERT_OK(Snapshot("1"));
  const Reference captured = reference_;
  const auto old = TableSet::OpenRecord(space_, *records_, "1", records_->Describe("1").value());
  ASSERT_OK(old);
  for (int turn = 0; turn < 60; ++turn) ChangeSomething(turn);
  ASSERT_OK(Snapshot("2"));
  ASSERT_OK(records_->Remove("1"));
  reference_ = captured;
  ExpectLookUp(**old, Range(-100, 400));
}

TEST_P(Tables, ALookupSeesNothingOfAChangeThatIsPrepared) {
  Write({1}, v1::Rows::FORM_VALUES);
  ASSERT_OK(tables_->PrepareWrite(std::array{BatchOf({1, 2}, v1::Rows::FORM_VALUES, 5)}, 0));
  ExpectRows(*tables_, {1, 2}, reference_);
  ASSERT_TRUE(tables_->Apply(AddGradients, {}));
  reference_.rows = {{1, {5, 0}}, {2, {5, 0}}};
  ExpectLookUp(*tables_, {1, 2});
}

TEST_P(Tables, OnceALookupHasMetAStepTheNextOnesKeepTheRowsThatTheyReplace) {
  const std::vector<int64_t> ids = {1, 2, 3, 4};
  const auto can_show_before = [&] {
    const absl::ReaderMutexLock lock(&tables_->readers());
    return tables_->CanShowBefore(std::array{RowRequest{0, ids}});
  };
  Step({1, 2}, 1);
  ASSERT_FALSE(can_show_before());
  for (int64_t turn = 0; turn < 30; ++turn) {
    const Reference before = reference_;
    Step({2, 3 + turn / 15}, 1);
    ASSERT_TRUE(can_show_before());
    ExpectRows(*tables_, ids, before, /*before=*/true);
    ExpectRows(*tables_, ids, reference_);
  }
}

TEST_P(Tables, AScanSinceAnyStepBringsACopyOfThatStepUpToDate) {
  std::map<int64_t, Entries> copies;
  for (int turn = 1; turn <= 200; ++turn) {
    copies.try_emplace(reference_.now, reference_.rows);
    ChangeSomething(turn);
    if (turn % 50 == 0) {
      ASSERT_OK(Snapshot(std::to_string(turn)));
      Reopen();
    }
    auto [since, copy] =
        *std::next(copies.begin(), static_cast<ptrdiff_t>(random_() % copies.size()));
    v1::PullRequest::Scan scan;
    scan.set_since(since);
    const auto source = tables_->PinScan(0, scan);
    ASSERT_OK(source);
    std::set<int64_t> seen;
    while (const BufferRef buffer = (*source)->NextRows().value()) {
      const RowBatch batch = RowBatch::Parse(buffer).value();
      for (size_t i = 0; i < batch.size(); ++i) {
        ASSERT_TRUE(seen.insert(batch.ids()[i]).second);
        copy.erase(batch.ids()[i]);
        if (batch.shape().form == v1::Rows::FORM_VALUES)
          copy[batch.ids()[i]].first = batch.row(i)[0];
      }
    }
    const auto same_value = [](const auto& a, const auto& b) {
      return a.first == b.first && a.second.first == b.second.first;
    };
    ASSERT_TRUE(std::ranges::equal(copy, reference_.rows, same_value))
        << turn << " since " << since;
  }
}

TEST_P(Tables, OnlyExpiryKeepsEverNewIdsFromGrowingIt) {
  for (int64_t turn = 0; turn < 300; ++turn) Step(SomeIds(turn * 20), 1);
  const uint64_t rows = tables_->Status()[0].rows();
  EXPECT_GE(rows, reference_.rows.size());
  EXPECT_EQ(rows<500, reference_.expire_after> 0) << rows;
}

TEST_P(Tables, AnIdleReaderLosesItsLease) {
  Write(SomeIds(0), v1::Rows::FORM_VALUES);
  const std::unique_ptr<ChunkSource> source = tables_->PinAfter(nullptr);
  tables_->RevokePinsIdleSince(absl::InfiniteFuture());
  EXPECT_THAT(source->NextRows(), testing::FailsWith(Unavailable.code, "read again"));
}

TEST_P(Tables, ACacheGivesWayToATableInMemoryAndARefusedChangeLeavesItsRoom) {
  v1::Tensor in_memory = spec_;
  in_memory.clear_device();
  spec_.mutable_table()->set_cache_bytes(spec_.device() == v1::DEVICE_DISK ? 16 << 20 : 0);
  TableSet tables(space_, *records_);
  tables.Add(0, spec_, 0, 0);
  tables.Add(1, in_memory, 0, 0);
  const auto write = [&](uint32_t table, int64_t first, uint32_t count) {
    std::vector<RowBatch> batches;
    for (int64_t id = first; id < first + count; ++id) {
      const RowBatch batch(device_, {table, v1::Rows::FORM_VALUES, kDim, 1});
      batch.ids()[0] = id;
      std::ranges::fill(batch.floats(), 0);
      batches.push_back(batch);
    }
    RETURN_IF_ERROR(tables.PrepareWrite(batches, 0));
    EXPECT_TRUE(tables.Apply(AddGradients, {}));
    return absl::OkStatus();
  };
  ASSERT_OK(write(0, 0, spec_.device() == v1::DEVICE_DISK ? 3500 : 1));
  EXPECT_THAT(write(1, -9000, 9000), testing::FailsWith(ResourceExhausted.code, "--memory-limit"));
  ASSERT_OK(write(1, 0, 5000));
}

INSTANTIATE_TEST_SUITE_P(DevicesAdmissionAndExpiry, Tables,
                         ::testing::Combine(::testing::Values(v1::DEVICE_CPU, v1::DEVICE_DISK),
                                            ::testing::Values(1, 3), ::testing::Values(0, 12)));

}  // namespace
}  // namespace stepwell::server
