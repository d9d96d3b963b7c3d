// The conformance suite that every Journal passes, with small entries and with large ones.

#include "storage/journal.h"

#include <array>
#include <limits>
#include <thread>

#include "storage/rocksdb/rocks_volume.h"
#include "tensor/cpu_device.h"
#include "tests/fakes/memory_volume.h"
#include "tests/storage/samples.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::testing {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr uint64_t kMost = std::numeric_limits<uint64_t>::max();

struct Case {
  const char* name;
  bool on_disk;
  Sizes sizes;
};

void PrintTo(const Case& test, std::ostream* out) { *out << test.name; }

class AnyJournal : public ::testing::TestWithParam<Case> {
 protected:
  storage::Journal& journal() { return volume_->journal(); }

  absl::Status Append(uint64_t model, uint64_t first, uint64_t last) {
    return AppendSamples(journal(), model, first, last, GetParam().sizes);
  }
  Positions Replay(uint64_t model, uint64_t after) {
    const absl::StatusOr<Positions> positions = ReplaySamples(journal(), model, after);
    EXPECT_OK(positions);
    return positions.value_or(Positions());
  }

 private:
  TempDir directory_;
  std::unique_ptr<storage::Volume> volume_ =
      GetParam().on_disk ? storage::OpenRocksVolume(directory_.path()).value()
                         : storage::NewMemoryVolume();
};

INSTANTIATE_TEST_SUITE_P(Adapters, AnyJournal,
                         ::testing::Values(Case{"memory", false, Small()},
                                           Case{"rocksdb_small", true, Small()},
                                           Case{"rocksdb_large", true, Large()}),
                         ::testing::PrintToStringParamName());

TEST_P(AnyJournal, ReplaysWhatFollowsAPosition) {
  ASSERT_OK(Append(1, 1, 3));
  EXPECT_THAT(Replay(1, 0), ElementsAre(1, 2, 3));
  EXPECT_THAT(Replay(1, 2), ElementsAre(3));
  EXPECT_THAT(Replay(1, 3), IsEmpty());
  EXPECT_THAT(Replay(1, kMost), IsEmpty());
  EXPECT_THAT(Replay(2, 0), IsEmpty());
}

TEST_P(AnyJournal, MixesEntriesOfAllSizes) {
  uint64_t last = 0;
  for (const Sizes& sizes : {Sizes(), GetParam().sizes, Sizes{0}, Sizes(1500, 1000), Large()}) {
    ++last;
    ASSERT_OK(AppendSamples(journal(), 1, last, last, sizes));
  }
  EXPECT_THAT(Replay(1, 0), ElementsAre(1, 2, 3, 4, 5));
}

TEST_P(AnyJournal, KeepsModelsApart) {
  for (const uint64_t model : Positions{kMost, 256, 255}) ASSERT_OK(Append(model, 1, 2));
  EXPECT_THAT(journal().Models().value(), ElementsAre(255, 256, kMost));
  ASSERT_OK(journal().Truncate(255, kMost));
  EXPECT_THAT(journal().Models().value(), ElementsAre(256, kMost));
  EXPECT_THAT(Replay(255, 0), IsEmpty());
  EXPECT_THAT(Replay(256, 0), ElementsAre(1, 2));
  EXPECT_THAT(Replay(kMost, 0), ElementsAre(1, 2));
}

TEST_P(AnyJournal, TruncatesWithOrWithoutACut) {
  ASSERT_OK(Append(1, 1, 2));
  journal().Cut(1);
  ASSERT_OK(Append(1, 3, 4));
  ASSERT_OK(journal().Truncate(1, 2));
  EXPECT_THAT(Replay(1, 2), ElementsAre(3, 4));
  ASSERT_OK(journal().Truncate(1, 3));
  ASSERT_OK(journal().Truncate(1, 1));
  EXPECT_THAT(Replay(1, 3), ElementsAre(4));
  EXPECT_THAT(ReplaySamples(journal(), 1, 2), FailsWith(StatusCode::kDataLoss, "entry 3: missing"));
}

TEST_P(AnyJournal, CarriesOnAfterBeingEmptied) {
  journal().Cut(1);
  ASSERT_OK(journal().Truncate(1, 0));
  ASSERT_OK(Append(1, 1, 2));
  ASSERT_OK(journal().Truncate(1, 2));
  EXPECT_THAT(journal().Models().value(), IsEmpty());
  ASSERT_OK(Append(1, 3, 4));
  EXPECT_THAT(Replay(1, 2), ElementsAre(3, 4));
}

TEST_P(AnyJournal, AGapIsDataLoss) {
  ASSERT_OK(Append(7, 1, 1));
  ASSERT_OK(Append(7, 3, 3));
  EXPECT_THAT(ReplaySamples(journal(), 7, 0),
              FailsWith(StatusCode::kDataLoss, "model 7, entry 2: missing"));
}

TEST_P(AnyJournal, ReplaysOntoTheGivenDeviceUntilTheVisitorFails) {
  ASSERT_OK(Append(1, 1, 3));
  CpuDevice device;
  Positions visited;
  const auto visit = [&](uint64_t position, const auto&, storage::Journal::Load load) {
    EXPECT_EQ(&load()->at(0)->device(), &device);
    visited.push_back(position);
    return position == 2 ? absl::CancelledError("enough") : absl::OkStatus();
  };
  EXPECT_EQ(journal().Replay(1, 0, device, visit), absl::CancelledError("enough"));
  EXPECT_THAT(visited, ElementsAre(1, 2));
}

TEST_P(AnyJournal, DoesNotSeeLaterWritesToTheChunks) {
  const std::array chunks = {RandomChunk(GetParam().sizes[0], 1)};
  chunks[0]->as<float>()[0] = 1;
  ASSERT_OK(journal().Append(1, 1, {}, chunks));
  chunks[0]->as<float>()[0] = 2;
  float replayed = 0;
  ASSERT_OK(journal().Replay(1, 0, Cpu(), [&](uint64_t, const auto&, storage::Journal::Load load) {
    replayed = load()->at(0)->as<float>()[0];
    return absl::OkStatus();
  }));
  EXPECT_EQ(replayed, 1);
}

TEST_P(AnyJournal, TruncatesBesideAppends) {
  const auto run = [&](uint64_t model) {
    for (uint64_t last = 0; last < 20; ++last) {
      if (last % 3 == 0) journal().Cut(model);
      std::jthread truncation([&] { EXPECT_OK(journal().Truncate(model, last)); });
      ASSERT_OK(Append(model, last + 1, last + 1));
      truncation.join();
      ASSERT_THAT(Replay(model, last), ElementsAre(last + 1));
    }
  };
  const std::array models = {std::jthread(run, 1), std::jthread(run, 2)};
}

}  // namespace
}  // namespace stepwell::testing
