// A seed that the product refuses leaves its target fuzzing little more than error messages.

#include <gtest/gtest.h>

#include "tests/fuzz/targets/target.h"

namespace stepwell::fuzz {
namespace {

TEST(FuzzTargets, AcceptTheirSeeds) {
  for (const Target& target : AllTargets()) {
    const std::vector<Input> seeds = target.seeds();
    EXPECT_FALSE(seeds.empty()) << target.name;
    for (size_t i = 0; i < seeds.size(); ++i) {
      EXPECT_TRUE(target.run(Split(Join(seeds[i])))) << target.name << ", seed " << i;
    }
  }
}

}  // namespace
}  // namespace stepwell::fuzz
