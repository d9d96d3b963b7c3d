// Early returns for functions that report through absl::Status.

#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define STEPWELL_CONCAT_IMPL(a, b) a##b
#define STEPWELL_CONCAT(a, b) STEPWELL_CONCAT_IMPL(a, b)

#define RETURN_IF_ERROR(expr)                                      \
  do {                                                             \
    if (absl::Status error_ = (expr); !error_.ok()) return error_; \
  } while (false)

#define ASSIGN_OR_RETURN(lhs, expr) \
  ASSIGN_OR_RETURN_IMPL(STEPWELL_CONCAT(result_, __LINE__), lhs, expr)
#define ASSIGN_OR_RETURN_IMPL(result, lhs, expr)       \
  auto result = (expr);                                \
  if (!result.ok()) return std::move(result).status(); \
  lhs = *std::move(result)
