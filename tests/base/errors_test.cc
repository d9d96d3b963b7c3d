#include "base/errors.h"

#include <gtest/gtest.h>

#include <set>

namespace stepwell {
namespace {

TEST(Errors, ConcatenateTheirArguments) {
  EXPECT_EQ(NonFinite("element ", 7, " is ", 1.5), absl::OutOfRangeError("element 7 is 1.5"));
}

TEST(Errors, CanBeToldApartByCodeAlone) {
  const std::set codes = {InvalidArgument.code,   NonFinite.code,   NotFound.code,
                          AlreadyExists.code,     Unavailable.code, Timeout.code,
                          ResourceExhausted.code, Fenced.code,      RolledBack.code,
                          StateLost.code};
  EXPECT_EQ(codes.size(), 10);
}

TEST(Annotate, PutsContextFirstAndKeepsTheCode) {
  EXPECT_EQ(Annotate(StateLost("bad checksum"), "step ", 3), StateLost("step 3: bad checksum"));
}

TEST(Annotate, LeavesOkAlone) { EXPECT_EQ(Annotate(absl::OkStatus(), "step"), absl::OkStatus()); }

}  // namespace
}  // namespace stepwell
