#include "server/commit/membership.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/replica/copies.h"
#include "storage/format_version.h"

namespace stepwell::server {
namespace {

constexpr const char* kReshard = "; to change the number of shards, use `stepwell copy`";

// Includes the format, because builds between two releases share a version number and may still
// differ in what a request means.
std::string Release() {
  return absl::StrCat(STEPWELL_VERSION, " with format ", storage::kFormatVersion);
}

absl::Status CheckFlags(const peer::Greeting& greeting, size_t shard, const ModelOptions& options) {
  if (greeting.version() != Release()) {
    return InvalidArgument("it runs release ", Quoted(greeting.version()), ", not ", Release(),
                           "; give every server the same");
  }
  if (!std::ranges::equal(greeting.addresses(), options.cluster)) {
    return InvalidArgument("its --cluster is ", Quoted(absl::StrJoin(greeting.addresses(), ",")),
                           ", not ", Quoted(absl::StrJoin(options.cluster, ",")),
                           "; give every server the same list");
  }
  if (greeting.shard() != shard) {
    return InvalidArgument("the server there has --shard ", greeting.shard(),
                           "; each server's index is its place in --cluster, from 0");
  }
  if (greeting.journaling() != (options.durability == Durability::kJournal)) {
    return InvalidArgument("its --durability differs; give every server the same");
  }
  return absl::OkStatus();
}

}  // namespace

std::string DescribeShard(const ModelOptions& options, size_t shard) {
  return absl::StrCat("shard ", shard, " at ", options.AddressOf(shard));
}

absl::Status CheckVolumeFits(storage::Volume& volume, const ModelOptions& options) {
  const stored::VolumeLabel label = volume.label();
  if (label.has_membership()) {
    const stored::Membership& member = label.membership();
    if (member.shard() == options.shard && member.shards() == options.shards()) {
      return absl::OkStatus();
    }
    return InvalidArgument(
        "the data directory is that of shard ", member.shard(), " of ", member.shards(),
        ", and this server is ",
        options.alone() ? "alone" : absl::StrCat("shard ", options.shard, " of ", options.shards()),
        "; check --data-dir, --shard and --cluster",
        member.shards() == options.shards() ? "" : kReshard);
  }
  if (options.alone()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<uint64_t> models, volume.ListModels());
  if (models.empty()) return absl::OkStatus();
  return InvalidArgument("the data directory has the models of a server that was alone", kReshard);
}

peer::Greeting Introduce(const stored::VolumeLabel& label, const ModelOptions& options) {
  peer::Greeting greeting;
  *greeting.mutable_label() = label;
  *greeting.mutable_addresses() = {options.cluster.begin(), options.cluster.end()};
  greeting.set_version(Release());
  greeting.set_shard(options.shard);
  greeting.set_journaling(options.durability == Durability::kJournal);
  return greeting;
}

absl::Status CheckFollower(const peer::Greeting& greeting, size_t shard,
                           const stored::VolumeLabel& own, const ModelOptions& options) {
  RETURN_IF_ERROR(CheckFlags(greeting, shard, options));
  const stored::VolumeLabel& label = greeting.label();
  if (label.has_membership() && label.membership().cluster() != own.id()) {
    return StateLost(own.has_membership()
                         ? "its data directory is another cluster's"
                         : "it belongs to a cluster, and the data directory of shard 0 is empty",
                     "; put back the right one");
  }
  if (own.has_membership() && label.id() != own.membership().volumes(static_cast<int>(shard) - 1)) {
    return StateLost("its data directory is empty, or not the one that it joined the cluster with",
                     "; put back the right one");
  }
  if (label.epoch() > own.epoch()) {
    return StateLost(
        "it has followed a later lead, so the data directory of shard 0 is older than ",
        "the cluster; put back the right one");
  }
  return absl::OkStatus();
}

void FillInShard(const v1::GetStatusResponse& server, v1::ShardStatus& shard) {
  shard.set_memory_limit_bytes(server.memory_limit_bytes());
  shard.set_memory_reserved_bytes(server.memory_reserved_bytes());
  shard.set_disk_free_bytes(server.disk_free_bytes());
  if (server.has_replication()) *shard.mutable_replication() = server.replication();
  if (shard.problem().empty()) shard.set_problem(server.storage_error());
}

void CountLeastCopies(const ModelOptions& options, v1::GetStatusResponse& status) {
  if (options.copies == nullptr) return;
  for (const v1::ShardStatus& shard : status.shards()) {
    status.set_copies(std::min(status.copies(), CopiesInSync(shard.replication())));
  }
}

v1::GetStatusResponse GatherStatus(v1::GetStatusResponse own, const v1::GetStatusRequest& request,
                                   const ModelOptions& options, PeerLink& link) {
  peer::GreetRequest greet;
  *greet.mutable_status() = request;
  std::vector<absl::StatusOr<peer::Greeting>> greetings = link.Greet(greet, kGreetingTime);
  peer::Greeting& self = greetings[options.shard].emplace(Introduce({}, options));
  *self.mutable_status() = std::move(own);

  // The lead knows the models, and which followers it can use.
  const bool from_lead = greetings[0].ok() && CheckFlags(*greetings[0], 0, options).ok();
  v1::GetStatusResponse status = (from_lead ? *greetings[0] : self).status();
  for (size_t index = 0; index < greetings.size(); ++index) {
    v1::ShardStatus& shard = std::cmp_less(index, status.shards_size())
                                 ? *status.mutable_shards(static_cast<int>(index))
                                 : *status.add_shards();
    shard.set_address(options.AddressOf(index));
    const absl::StatusOr<peer::Greeting>& greeting = greetings[index];
    const absl::Status sound =
        greeting.ok() ? CheckFlags(*greeting, index, options) : greeting.status();
    if (sound.ok()) {
      FillInShard(greeting->status(), shard);
    } else {
      shard.set_problem(std::string(sound.message()));
      shard.clear_replication();  // What the lead last heard may no longer hold.
    }
    if (shard.problem().empty()) continue;
    for (v1::ModelStatus& model : *status.mutable_models()) {
      if (model.finished()) continue;
      absl::StrAppend(model.mutable_waiting_for(), model.waiting_for().empty() ? "" : " and ",
                      DescribeShard(options, index));
    }
  }
  CountLeastCopies(options, status);
  return status;
}

}  // namespace stepwell::server
