#include "server/net/descriptor_budget.h"

#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <limits>

namespace stepwell::server {
namespace {

// The most descriptors to reserve for storage, which is more than RocksDB keeps open.
constexpr int kMostForStorage = 1024;
// The most to reserve for the admin port, and as many again for spills.
constexpr int kLargestShare = 256;

int DescriptorLimit() {
  constexpr int kUnlimited = std::numeric_limits<int>::max();
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return kUnlimited;
  return static_cast<int>(std::min<rlim_t>(limit.rlim_cur, kUnlimited));
}

int ShareOf(int limit) { return std::clamp(limit / 16, 1, kLargestShare); }

}  // namespace

bool MayKeepDescriptor(int descriptor, DescriptorUse use) {
  const int limit = DescriptorLimit();
  const int for_storage = std::min(limit / 4, kMostForStorage);
  const int for_admin = ShareOf(limit);
  const int for_spills = use == DescriptorUse::kSpill ? 0 : ShareOf(limit);
  return descriptor < limit - for_storage - for_admin - for_spills;
}

bool HasRoomForConnection() {
  const int next = eventfd(0, EFD_CLOEXEC);
  if (next < 0) return false;
  close(next);
  return MayKeepDescriptor(next, DescriptorUse::kConnection);
}

int AdminConnectionShare() { return ShareOf(DescriptorLimit()); }

}  // namespace stepwell::server
