#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace stepwell::server {

// For a Waiting message: `worker "1" to push`, `workers "2", "3" to join`.
// `present` have joined a job of `expected` workers, and the `silent` among them have not pushed.
std::string DescribeAwaited(const std::vector<std::string>& present,
                            const std::vector<std::string>& silent, size_t expected);

// As above, for a round that takes any workers, and is `missing` some for its quorum.
std::string DescribeAwaitedQuorum(const std::vector<std::string>& silent, size_t missing);

// `worker "a"`, or `workers "a", "b"`, shortened if there are many.
std::string DescribeWorkers(const std::vector<std::string>& workers);

}  // namespace stepwell::server
