#include "tests/simulation/arbiter.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/errors.h"

namespace stepwell::simulation {
namespace {

peer::Group ParseGroup(const std::string& text) {
  peer::Group group;
  STEPWELL_CHECK(text.empty() || google::protobuf::util::JsonStringToMessage(text, &group).ok());
  return group;
}

bool RemovesAStandby(const peer::Group& before, const peer::Group& after) {
  const auto in_sync = [](const peer::Group& group) {
    return std::ranges::count_if(group.copies(), &peer::Group::Copy::in_sync);
  };
  return before.term() == after.term() && in_sync(after) < in_sync(before);
}

}  // namespace

peer::Group FickleArbiter::group(uint32_t shard) { return ParseGroup(records_[shard].text); }

absl::Status FickleArbiter::Apply(const Change& change) {
  server::Arbiter::Record& record = records_[change.shard];
  if (record.version != change.version) return absl::AbortedError("the record has changed");
  spdlog::debug("the record of shard {} becomes {}", change.shard, change.text);
  record = {change.text, std::to_string(++versions_)};
  return absl::OkStatus();
}

void FickleArbiter::Stir() {
  if (late_.empty() || fate_.Below(3) > 0) return;
  const auto chosen = late_.begin() + static_cast<ptrdiff_t>(fate_.Below(late_.size()));
  if (Apply(*chosen).ok()) fate_.Note("swap took effect late");
  late_.erase(chosen);
}

absl::StatusOr<server::Arbiter::Record> FickleArbiter::Line::Read(uint32_t shard) {
  Fate& fate = arbiter_.fate_;
  if (cut || fate.Strikes("arbiter silent")) return Unavailable("the arbiter does not answer");
  Record record = arbiter_.records_[shard];
  if (fate.removed == Removed::kOnlyCopiesInSyncArePromoted && is_standbys &&
      !record.text.empty()) {
    peer::Group group = ParseGroup(record.text);
    for (peer::Group::Copy& copy : *group.mutable_copies()) copy.set_in_sync(true);
    record.text.clear();
    STEPWELL_CHECK(google::protobuf::util::MessageToJsonString(group, &record.text).ok());
  }
  return record;
}

absl::Status FickleArbiter::Line::Swap(uint32_t shard, const std::string& version,
                                       const std::string& text, const std::string& /*holder*/) {
  Fate& fate = arbiter_.fate_;
  if (fate.removed == Removed::kRemovalsAreRecordedFirst &&
      RemovesAStandby(arbiter_.group(shard), ParseGroup(text))) {
    return absl::OkStatus();
  }
  const Change change{shard, version, text};
  if (fate.Strikes("swap delayed", 4)) {
    arbiter_.late_.push_back(change);
  } else if (!cut && !fate.Strikes("swap lost", 2)) {
    absl::Status applied = arbiter_.Apply(change);
    if (!fate.Strikes("swap's answer lost", 4)) return applied;
  }
  if (fate.removed == Removed::kTimeoutsAreUnknownOutcomes) return absl::OkStatus();
  return Unavailable("the swap timed out");
}

}  // namespace stepwell::simulation
