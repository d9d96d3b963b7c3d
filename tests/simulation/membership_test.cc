#include "server/commit/membership.h"

#include <gtest/gtest.h>

#include "base/errors.h"
#include "tests/support/status_matchers.h"

namespace stepwell::server {
namespace {

TEST(Membership, AFollowerOfAnotherReleaseIsNotUsed) {
  const std::vector<std::string> cluster = {"lead:1", "follower:1"};
  peer::Greeting greeting = Introduce({}, {.cluster = cluster, .shard = 1});
  EXPECT_OK(CheckFollower(greeting, 1, {}, {.cluster = cluster}));
  greeting.set_version("99.0.0");
  EXPECT_THAT(CheckFollower(greeting, 1, {}, {.cluster = cluster}),
              testing::FailsWith(InvalidArgument.code, "99.0.0"));
}

// The first release sends only its version number, with no format.
TEST(Membership, AFollowerOfAnotherFormatIsNotUsed) {
  const std::vector<std::string> cluster = {"lead:1", "follower:1"};
  peer::Greeting greeting = Introduce({}, {.cluster = cluster, .shard = 1});
  greeting.set_version(greeting.version().substr(0, greeting.version().find(' ')));
  EXPECT_THAT(CheckFollower(greeting, 1, {}, {.cluster = cluster}),
              testing::FailsWith(InvalidArgument.code, "with format"));
}

}  // namespace
}  // namespace stepwell::server
