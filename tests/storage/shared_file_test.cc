#include "formats/models/shared_file.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include "tests/support/status_matchers.h"

namespace stepwell::storage {
namespace {

TEST(SharedFile, ATemporaryFileOnDiskIsPrivate) {
  ASSERT_OK_AND_ASSIGN(const auto file, SharedFile::Temporary());
  struct stat facts = {};
  ASSERT_EQ(fstat(file->descriptor(), &facts), 0);
  EXPECT_EQ(facts.st_mode & 0777, 0600U);
}

}  // namespace
}  // namespace stepwell::storage
