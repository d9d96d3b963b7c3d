#include "server/optim/schedule.h"

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <cmath>
#include <numbers>
#include <string>

#include "base/errors.h"
#include "tests/support/status_matchers.h"

namespace stepwell::optim {
namespace {

v1::Schedule ScheduleOf(const std::string& text) {
  v1::Schedule schedule;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &schedule));
  return schedule;
}

TEST(Schedule, CosineIsAsExactAsTheCLibrarysAndStaysAtItsEnd) {
  const v1::Schedule cosine = ScheduleOf("cosine { steps: 1000 }");
  for (int step = 0; step <= 1000; ++step) {
    EXPECT_NEAR(ScheduleFactor(cosine, step), (1 + std::cos(std::numbers::pi * step / 1000)) / 2,
                1e-15);
  }
  EXPECT_EQ(ScheduleFactor(cosine, 0), 1);
  EXPECT_EQ(ScheduleFactor(cosine, UINT64_MAX), 0);
}

TEST(Schedule, EachPartOfASequenceStartsFromZeroAfterTheWarmUp) {
  const v1::Schedule schedule = ScheduleOf(R"(warmup: 2 sequential {
      schedules { exponential { gamma: 0.5 } } milestones: 2
      schedules { linear { steps: 2 start_factor: 3 end_factor: 1 } } })");
  ASSERT_OK(ValidateSchedule(schedule));
  std::vector<double> factors(8);
  for (size_t step = 0; step < factors.size(); ++step)
    factors[step] = ScheduleFactor(schedule, step);
  EXPECT_THAT(factors, ::testing::ElementsAre(0.5, 1, 1, 0.5, 3, 2, 1, 1));
}

TEST(Schedule, WhatIsWrongWithOneIsNamed) {
  std::string deep = "constant {}";
  for (int level = 0; level < 8; ++level)
    deep = absl::StrCat("sequential { schedules { ", deep, " } }");
  for (const auto& [text, cause] : std::initializer_list<std::pair<std::string, std::string>>{
           {"warmup: 3", "no kind"},
           {"cosine {}", "cosine.steps is 0"},
           {"step { step_size: 1 gamma: 1.5 }", "step.gamma is 1.5"},
           {"constant { factor: nan }", "constant.factor is nan"},
           {"sequential { schedules { constant {} } milestones: 1 }", "one fewer"},
           {deep, "nested 8 deep"}}) {
    EXPECT_THAT(ValidateSchedule(ScheduleOf(text)),
                testing::FailsWith(InvalidArgument.code, cause));
  }
}

}  // namespace
}  // namespace stepwell::optim
