#include "tensor/simd.h"

#include <gmock/gmock.h>

#include <string>

#include "tests/support/status_matchers.h"

namespace stepwell {
namespace {

using testing::FailsWith;

class SimdTarget : public ::testing::Test {
 protected:
  void TearDown() override { EXPECT_OK(SelectSimdTarget("auto")); }
};

TEST_F(SimdTarget, DefaultsToTheBestThatCanBeSelected) {
  const std::string initial = SimdTargetName();
  std::string best;
  for (const std::string name : {"scalar", "neon", "avx2", "avx512"}) {
    if (!SelectSimdTarget(name).ok()) continue;
    EXPECT_EQ(SimdTargetName(), name);
    best = name;
  }
  EXPECT_EQ(initial, best);
}

TEST_F(SimdTarget, AutoUndoesAChoice) {
  const std::string initial = SimdTargetName();
  ASSERT_OK(SelectSimdTarget("scalar"));
  ASSERT_OK(SelectSimdTarget("auto"));
  EXPECT_EQ(SimdTargetName(), initial);
}

TEST_F(SimdTarget, UnknownNameChangesNothing) {
  ASSERT_OK(SelectSimdTarget("scalar"));
  EXPECT_THAT(SelectSimdTarget("mmx"), FailsWith(absl::StatusCode::kInvalidArgument,
                                                 R"(unknown SIMD target "mmx"; use one of )"));
  EXPECT_EQ(SimdTargetName(), "scalar");
}

TEST_F(SimdTarget, TargetOfAnotherArchitectureChangesNothing) {
  const std::string foreign = SelectSimdTarget("neon").ok() ? "avx2" : "neon";
  ASSERT_OK(SelectSimdTarget("scalar"));
  EXPECT_THAT(SelectSimdTarget(foreign),
              FailsWith(absl::StatusCode::kInvalidArgument, "this CPU lacks"));
  EXPECT_EQ(SimdTargetName(), "scalar");
}

}  // namespace
}  // namespace stepwell
