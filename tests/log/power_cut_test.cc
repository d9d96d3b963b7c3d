// Seeded lives of a log, on a disk that fills, fails, loses power and is damaged.

#include <deque>
#include <span>

#include "tests/log/fixture.h"

namespace stepwell::storage {
namespace {

class Life {
 public:
  explicit Life(uint64_t seed) : disk_(seed), random_(seed) {}

  void Run() {
    ASSERT_OK(Log::Create(disk_, "/log"));
    for (int restart = 0; restart < 5; ++restart) {
      const bool full = Chance(3);
      FailAt(disk_, static_cast<int>(random_() % 60),
             full ? absl::ResourceExhaustedError("full") : absl::UnavailableError("broken"),
             /*for_good=*/!full || Chance(2));
      disk_.SetCapacity(Chance(4) ? disk_.used_bytes() + random_() % 400'000 : 1 << 30);
      ASSERT_NO_FATAL_FAILURE(Work(12));
      Chance(3) ? disk_.Crash() : disk_.CutPower();
    }
    disk_.SetHook(nullptr);
    disk_.SetCapacity(1 << 30);
    errors_ = 0;
    ASSERT_NO_FATAL_FAILURE(Work(3));
    ASSERT_EQ(errors_, 0);
    Damage();
  }

 private:
  bool Chance(int one_in) { return random_() % one_in == 0; }
  std::vector<Contents> Needed() const { return {frames_.begin() + snapshot_, frames_.end()}; }

  // Whether the log can go on.
  bool Survives(const absl::Status& status) {
    EXPECT_FALSE(absl::IsDataLoss(status) || absl::IsNotFound(status)) << status;
    errors_ += status.ok() ? 0 : 1;
    return status.ok();
  }

  void Work(int steps) {
    const auto opened = Log::Open(disk_, "/log", snapshot_);
    if (!Survives(opened.status())) return;
    Log& log = **opened;
    NoteDurable(log);
    unsynced_.clear();
    ASSERT_EQ(log.last_position(), frames_.size());
    if (const auto read = ReadAll(log, snapshot_); Survives(read.status())) {
      ASSERT_TRUE(*read == Needed());
    }
    for (int step = 0; step < steps; ++step) {
      const absl::Status status = AddFrame(log);
      NoteDurable(log);
      if (!Survives(status) && !absl::IsResourceExhausted(status)) return;
      if (Chance(3)) log.Cut();
      if (Chance(3)) {
        snapshot_ = std::max(snapshot_, frames_.size() - std::min(frames_.size(), random_() % 4));
        ASSERT_OK(log.Truncate(snapshot_));
      }
      if (Chance(12)) log.DropSpareFiles();
    }
  }

  // Adds a frame in one of the ways that a step can, and may leave it unsynced.
  absl::Status AddFrame(Log& log) {
    // Few tags and sizes, so that what a file held before often looks like the new frame.
    const size_t size = Chance(6) ? (Chance(2) ? 270'000 : kFullChunk) : random_() % 3 * 3000;
    const Contents frame = Sample(random_() % 3, {size, 8});
    const uint64_t expected = frames_.size() + unsynced_.size() + 1;
    const Parts parts(frame, device_);
    if (Chance(3)) {
      const Parts other(Sample(random_() % 3, {size, 8}), device_);
      const std::span arrived = std::span((Chance(4) ? other : parts).chunks).first(1 + Chance(2));
      log.WriteAhead(expected, arrived, size + kBlockBytes);
    }
    const bool at_once = Chance(2);
    const auto position =
        at_once ? log.Append(0, parts.entry, parts.chunks) : log.Add(0, parts.entry, parts.chunks);
    if (position.ok() || (at_once && !absl::IsResourceExhausted(position.status()))) {
      unsynced_.push_back(frame);
    }
    RETURN_IF_ERROR(position.status());
    EXPECT_EQ(*position, expected);
    if (!at_once && Chance(2)) return absl::OkStatus();
    RETURN_IF_ERROR(log.Sync(*position));
    EXPECT_EQ(log.last_position(), *position);
    return absl::OkStatus();
  }

  void NoteDurable(const Log& log) {
    while (frames_.size() < log.last_position() && !unsynced_.empty()) {
      frames_.push_back(unsynced_.front());
      unsynced_.pop_front();
    }
  }

  // Whatever happens to one file, the log is whole or says that it is not.
  void Damage() {
    const std::vector<std::string> names = *disk_.List("/log");
    const std::string path = "/log/" + names[random_() % names.size()];
    const std::string contents = disk_.Contents(path);
    if (contents.empty() || Chance(4)) {
      ASSERT_OK(disk_.Remove(path));
    } else if (Chance(4)) {
      disk_.SetContents(path, contents.substr(0, random_() % contents.size()));
    } else {
      const size_t in_a_mark = random_() % 2 * kBlockBytes + random_() % 72;
      disk_.FlipBit(path, (Chance(2) ? in_a_mark : random_()) % contents.size() * 8);
    }
    const auto read = Recover(disk_, snapshot_);
    ASSERT_TRUE(read.ok() ? *read == Needed() : absl::IsDataLoss(read.status())) << read.status();
  }

  CpuDevice device_;
  FaultyFileSystem disk_;
  std::mt19937_64 random_;
  std::vector<Contents> frames_;   // Those that were acknowledged, or found by a recovery.
  std::deque<Contents> unsynced_;  // Those after them, which a crash may or may not leave.
  size_t snapshot_ = 0;
  int errors_ = 0;
};

TEST(PowerCut, LosesNoAcknowledgedFrameAndIsNeverTakenForDamage) {
  for (uint64_t seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Life(seed).Run();
  }
}

TEST(PowerCut, LeavesTheOldLogOrTheNewOrNoneDuringCreate) {
  for (int seed = 0; seed < 10'000; ++seed) {
    FaultyFileSystem disk(seed);
    ASSERT_OK(Append(*Log::Create(disk, "/log").value(), Sample(1)));
    FailAt(disk, seed % 30, absl::UnavailableError("broken"), /*for_good=*/true);
    const bool created = Log::Create(disk, "/log").ok();
    disk.CutPower();
    disk.SetHook(nullptr);
    const auto frames = Recover(disk);
    if (created || !absl::IsNotFound(frames.status())) {
      ASSERT_OK(frames) << seed;
      ASSERT_LE(frames->size(), created ? 0 : 1) << seed;
    }
    ASSERT_OK(Log::Create(disk, "/log")) << seed;
  }
}

}  // namespace
}  // namespace stepwell::storage
