#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace stepwell::server {

// Those who have yet to join a job of `expected` workers, besides the `present`: `workers "2",
// "3"`, or `2 more of 4 workers`.
std::string DescribeAbsent(const std::vector<std::string>& present, size_t expected);

// `worker "a"`, or `workers "a", "b"`, shortened if there are many.
std::string DescribeWorkers(const std::vector<std::string>& workers);

}  // namespace stepwell::server
