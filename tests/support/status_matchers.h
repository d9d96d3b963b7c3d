// GoogleTest assertions for absl::Status and absl::StatusOr.

#pragma once

#include <gmock/gmock.h>

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "base/status_macros.h"

namespace stepwell::testing {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches a Status or StatusOr with this code, whose message contains `text`.
MATCHER_P2(FailsWith, code, text, "") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << "which is " << status;
  return status.code() == code && std::string(status.message()).find(text) != std::string::npos;
}

}  // namespace stepwell::testing

#define EXPECT_OK(expr) EXPECT_EQ(::stepwell::testing::StatusOf(expr), absl::OkStatus())
#define ASSERT_OK(expr) ASSERT_EQ(::stepwell::testing::StatusOf(expr), absl::OkStatus())

#define ASSERT_OK_AND_ASSIGN(lhs, expr) \
  ASSERT_OK_AND_ASSIGN_IMPL(STEPWELL_CONCAT(result_, __LINE__), lhs, expr)
#define ASSERT_OK_AND_ASSIGN_IMPL(result, lhs, expr) \
  auto result = (expr);                              \
  ASSERT_OK(result);                                 \
  lhs = *std::move(result)
