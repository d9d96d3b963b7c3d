#include "server/rounds/awaited.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace stepwell::server {

// Workers that have not joined have no names yet. But if those present are named by rank, the
// missing ranks are the absent ones.
std::string DescribeAbsent(const std::vector<std::string>& present, size_t expected) {
  const std::set<std::string> names(present.begin(), present.end());
  std::vector<std::string> ranks;
  for (size_t rank = 0; rank < expected; ++rank) {
    if (!names.contains(std::to_string(rank))) ranks.push_back(std::to_string(rank));
  }
  const size_t absent = expected - present.size();
  if (ranks.size() == absent) return DescribeWorkers(ranks);
  return absl::StrCat(absent, " more of ", expected, " workers");
}

std::string DescribeWorkers(const std::vector<std::string>& workers) {
  constexpr size_t kMostNamed = 8;
  std::string text = workers.size() == 1 ? "worker " : "workers ";
  const size_t named = std::min(workers.size(), kMostNamed);
  for (size_t i = 0; i < named; ++i) absl::StrAppend(&text, i > 0 ? ", " : "", Quoted(workers[i]));
  if (workers.size() > named) absl::StrAppend(&text, " and ", workers.size() - named, " more");
  return text;
}

}  // namespace stepwell::server
