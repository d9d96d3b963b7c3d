#include "server/standby/group_records.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::server {
namespace {

// Longer than the lead's pause between attempts to greet a follower that does not answer.
constexpr absl::Duration kDoubtLasts = absl::Seconds(3);
constexpr absl::Duration kLongestUnread = absl::Seconds(10);

}  // namespace

GroupRecords::GroupRecords(Arbiter& arbiter, const ModelOptions& options)
    : arbiter_(arbiter),
      options_(options),
      shards_(options.shards(), {.doubted_at = options.clock()}) {}

absl::StatusOr<GroupRecords::Reading> GroupRecords::Read(uint32_t shard) {
  ASSIGN_OR_RETURN(const Arbiter::Record record, arbiter_.Read(shard));
  Reading reading{.version = record.version};
  if (record.text.empty()) return reading;
  if (const absl::MutexLock lock(&mu_); record.text == shards_[shard].text) {
    reading.group = shards_[shard].group;
    return reading;
  }
  google::protobuf::util::JsonParseOptions lenient;
  lenient.ignore_unknown_fields = true;  // A later release then gets an error that names it.
  if (!google::protobuf::util::JsonStringToMessage(record.text, &reading.group, lenient).ok() ||
      FindCopy(reading.group, reading.group.primary()) == nullptr || reading.group.id() == 0) {
    return InvalidArgument(arbiter_.Describe(shard), " holds something that is not Stepwell's; ",
                           "give --arbiter a key of its own");
  }
  Note(shard, reading.group, record.text);
  return reading;
}

absl::Status GroupRecords::Swap(Reading changed) {
  peer::Group& group = changed.group;
  group.set_changes(group.changes() + 1);
  std::string text;
  if (!google::protobuf::util::MessageToJsonString(group, &text).ok()) {
    return InvalidArgument("the address of a copy is not valid UTF-8");
  }
  RETURN_IF_ERROR(arbiter_.Swap(options_.shard, changed.version, text, PrimaryAddress(group)));
  Note(options_.shard, group, text);
  return absl::OkStatus();
}

void GroupRecords::Note(uint32_t shard, const peer::Group& group, const std::string& text) {
  const absl::MutexLock lock(&mu_);
  Shard& known = shards_[shard];
  if (group.id() == known.group.id() && group.changes() < known.group.changes()) return;
  known.group = group;
  known.text = text;
}

void GroupRecords::Refresh() {
  for (uint32_t shard = 0; shard < options_.shards(); ++shard) {
    absl::ReleasableMutexLock lock(&mu_);
    Shard& known = shards_[shard];
    const absl::Time now = options_.clock();
    const bool doubted = known.group.id() == 0 || now < known.doubted_at + kDoubtLasts ||
                         now > known.read_at + kLongestUnread;
    if (doubted) known.read_at = now;
    lock.Release();
    if (shard != options_.shard && doubted && absl::IsUnavailable(Read(shard).status())) return;
  }
}

void GroupRecords::Doubt(uint32_t shard) {
  const absl::MutexLock lock(&mu_);
  shards_[shard].doubted_at = options_.clock();
}

peer::Group GroupRecords::Known(uint32_t shard) const {
  const absl::MutexLock lock(&mu_);
  return shards_[shard].group;
}

std::string GroupRecords::KnownPrimary(uint32_t shard) const {
  const absl::MutexLock lock(&mu_);
  return PrimaryAddress(shards_[shard].group);
}

const peer::Group::Copy* FindCopy(const peer::Group& group, uint64_t id) {
  const auto found = std::ranges::find(group.copies(), id, &peer::Group::Copy::id);
  return found == group.copies().end() ? nullptr : &*found;
}

std::string PrimaryAddress(const peer::Group& group) {
  const peer::Group::Copy* const primary = FindCopy(group, group.primary());
  return primary != nullptr ? primary->address() : "";
}

v1::ReplicationStatus::Role RoleIn(const peer::Group& group, uint64_t id) {
  const peer::Group::Copy* const copy = FindCopy(group, id);
  if (copy == nullptr || !copy->in_sync()) return v1::ReplicationStatus::ROLE_CATCHING_UP;
  return id == group.primary() ? v1::ReplicationStatus::ROLE_PRIMARY
                               : v1::ReplicationStatus::ROLE_IN_SYNC;
}

}  // namespace stepwell::server
