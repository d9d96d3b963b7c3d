#include "storage/rocksdb/journal_row.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "base/errors.h"
#include "tensor/cpu_device.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::storage {
namespace {

TEST(JournalRow, SizesThatItsSegmentCannotHoldAreNotAllocated) {
  const testing::TempDir directory;
  const Folder segments(*rocksdb::Env::Default(), directory.path());
  CpuDevice device;
  const std::vector<BufferRef> chunks = {device.Allocate(8)};
  std::ranges::fill(chunks[0]->bytes(), std::byte{1});
  ASSERT_OK_AND_ASSIGN(const Extent extent, AppendToSegment(segments, 1, 0, chunks));
  EXPECT_OK(LoadChunks({.extent = extent, .chunk_sizes = {8}}, segments, device));

  constexpr uint64_t kLargest = std::numeric_limits<uint64_t>::max();
  for (const JournalRow& row : {JournalRow{.extent = extent, .chunk_sizes = {uint64_t{1} << 60}},
                                JournalRow{.extent = extent, .chunk_sizes = {8, kLargest}},
                                JournalRow{.extent = {1, kLargest}, .chunk_sizes = {8}}}) {
    EXPECT_THAT(LoadChunks(row, segments, device),
                testing::FailsWith(StateLost.code, "ends early"));
  }
}

}  // namespace
}  // namespace stepwell::storage
