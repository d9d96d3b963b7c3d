// Snapshots on real RocksDB, whose disk fails at a seeded write and then loses power. Set
// POWER_CUTS for a longer run.

#include <cstdlib>
#include <random>

#include "tests/storage/rocks_fixture.h"

namespace stepwell::testing {
namespace {

class PowerLoss : public RocksFixture {
 protected:
  // One tensor never changes, so records share it.
  static SampleRecord RecordOf(const std::string& key) {
    SampleRecord record = Sample(0, 64 * kKiB);
    record.manifest.set_request_id(std::stoul(key));
    record.Add("changing", {100});
    record.manifest.add_versions(1);
    record.manifest.add_versions(std::stoul(key));
    return record;
  }

  absl::Status Work() {
    std::string marks;
    if (!acknowledged_.empty()) {
      ASSIGN_OR_RETURN(
          rows_, store_->OpenRows(acknowledged_.rbegin()->first, {.paged = random_() % 2 == 0}));
      marks = acknowledged_.rbegin()->second;
    }
    while (true) {
      const std::string key = std::to_string(++last_key_);
      const size_t first = random_() % (std::min<size_t>(marks.size(), 50) + 1);
      const size_t count = random_() % 8 == 0 ? 520 : 3;
      RETURN_IF_ERROR(Put(*rows_, first, count, key.back()));
      marks.replace(first, count, count, key.back());
      RETURN_IF_ERROR(Snapshot(key, RecordOf(key)));
      acknowledged_[key] = marks;
      if (acknowledged_.size() < 3) continue;
      RETURN_IF_ERROR(store_->Remove(acknowledged_.extract(acknowledged_.begin()).key()));
    }
  }

  std::mt19937 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  uint64_t last_key_ = 1'000'000;
  std::map<std::string, std::string> acknowledged_;
};

TEST_F(PowerLoss, NothingAcknowledgedIsLostAndNothingIsTorn) {
  const char* const wanted = std::getenv("POWER_CUTS");  // NOLINT(concurrency-mt-unsafe)
  for (int cut = wanted == nullptr ? 25 : std::stoi(wanted); cut > 0; --cut) {
    SCOPED_TRACE(cut);
    disk().Inject(random_() % 3 == 0 ? Fault::kFull : Fault::kSyncFails, "", random_() % 80);
    EXPECT_FALSE(absl::IsDataLoss(Work()));
    CutPower();
    ASSERT_EQ(store_->List("").value().size(), acknowledged_.size());
    for (const auto& [key, marks] : acknowledged_) {
      ASSERT_OK(RecordOf(key).Compare(*store_, key));
      ASSERT_EQ(MarksOf(key).value(), marks);
    }
  }
  EXPECT_EQ(acknowledged_.size(), 2);
}

}  // namespace
}  // namespace stepwell::testing
