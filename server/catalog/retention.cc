#include "server/catalog/retention.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <iterator>
#include <set>

#include "absl/time/time.h"

namespace stepwell::server {
namespace {

using CheckpointSpan = std::span<const v1::Checkpoint>;
using Places = std::set<size_t>;  // In a list of checkpoints.

constexpr size_t kNewestKept = 3;
constexpr absl::Duration kReach = absl::Hours(24);

// Keeps the first checkpoint of each period until it has that age. Periods are counted from the
// epoch, so whether a checkpoint is the first of one never changes.
struct Tier {
  absl::Duration period;
  absl::Duration age;
};
constexpr std::array kTiers = {Tier{absl::Hours(2), absl::Hours(4)}, Tier{absl::Hours(8), kReach}};

Places NewestOf(CheckpointSpan all, size_t count) {
  Places places;
  for (size_t place = all.size() - std::min(count, all.size()); place < all.size(); ++place) {
    places.insert(place);
  }
  return places;
}

Places Thinned(CheckpointSpan all) {
  const auto made = [&](size_t place) {
    return absl::Microseconds(all[place].created_unix_micros());
  };
  Places kept = NewestOf(all, kNewestKept);
  size_t anchor = 0;  // The newest that is a day old, or else the oldest.
  for (size_t place = 1; place < all.size(); ++place) {
    const absl::Duration age = made(all.size() - 1) - made(place);
    if (age >= kReach) anchor = place;
    for (const Tier& tier : kTiers) {
      const bool first = made(place) / tier.period != made(place - 1) / tier.period;
      if (first && age < tier.age) kept.insert(place);
    }
  }
  kept.insert(anchor);
  return kept;
}

std::vector<std::string> NamesBesides(CheckpointSpan all, const Places& kept) {
  std::vector<std::string> names;
  for (size_t place = 0; place < all.size(); ++place) {
    if (!kept.contains(place)) names.push_back(all[place].name());
  }
  return names;
}

}  // namespace

std::vector<std::string> SurplusAutomatic(CheckpointSpan automatic, std::optional<int> keep,
                                          bool short_of_room) {
  if (keep) return NamesBesides(automatic, NewestOf(automatic, std::max(*keep, 1)));
  Places kept = Thinned(automatic);
  while (short_of_room && kept.size() > kNewestKept && kept.size() + 2 > automatic.size()) {
    kept.erase(std::prev(kept.end(), kNewestKept + 1));
  }
  return NamesBesides(automatic, kept);
}

std::vector<std::string> SurplusReplaced(CheckpointSpan replaced) {
  Places kept = NewestOf(replaced, kNewestKept);
  kept.insert(std::ranges::max_element(replaced, {}, &v1::Checkpoint::step) - replaced.begin());
  return NamesBesides(replaced, kept);
}

}  // namespace stepwell::server
