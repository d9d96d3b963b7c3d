#include "server/app/cluster_flags.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <limits>
#include <memory>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/app/quantities.h"
#include "server/net/host_port.h"
#include "server/partition/limits.h"

namespace stepwell::server {

absl::StatusOr<std::vector<std::string>> ParseCluster(const std::string& text) {
  std::vector<std::string> addresses;
  for (const auto piece : absl::StrSplit(text, absl::ByAnyChar(",\n"), absl::SkipWhitespace())) {
    const std::string given(absl::StripAsciiWhitespace(piece));
    const absl::StatusOr<HostPort> parsed = HostPort::Parse(given);
    RETURN_IF_ERROR(Annotate(parsed.status(), Quoted(given)));
    if (parsed->port == 0 || parsed->host == "0.0.0.0" || parsed->host == "::") {
      return InvalidArgument("workers and other servers cannot connect to ", Quoted(given));
    }
    const std::string address = absl::AsciiStrToLower(parsed->ToString());
    if (std::ranges::count(addresses, address) > 0) {
      return InvalidArgument(Quoted(given), " is listed twice");
    }
    addresses.push_back(address);
    if (addresses.size() > kMaxShards)
      return InvalidArgument("the limit is ", kMaxShards, " shards");
  }
  if (addresses.empty()) return InvalidArgument("expected HOST:PORT of each shard, with commas");
  return addresses;
}

absl::StatusOr<std::function<void(Point)>> ParseFailPoint(const std::string& text) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits(':', 1));
  const auto* const name = std::ranges::find(kPointNames, parts.first);
  const absl::StatusOr<int> count = ParseCount(parts.second, 1, std::numeric_limits<int>::max());
  if (name == kPointNames.end() || !count.ok()) {
    const auto append = [](std::string* out, std::string_view each) { *out += each; };
    return InvalidArgument("expected POINT:N, with one of ",
                           absl::StrJoin(kPointNames, ", ", append));
  }
  return [fatal = static_cast<Point>(name - kPointNames.begin()),
          left = std::make_shared<std::atomic<int>>(*count)](Point point) {
    if (point == fatal && --*left == 0) static_cast<void>(std::raise(SIGKILL));
  };
}

}  // namespace stepwell::server
