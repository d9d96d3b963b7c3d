// Whether servers and volumes belong together. Nothing here changes anything.

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "server/commit/peer_link.h"
#include "server/replica/options.h"
#include "storage/volume/volume.h"

namespace stepwell::server {

// A ticket is an epoch and a count within it. The lead durably begins an epoch when it starts, and
// before its followers write a record. Each follower stores the latest epoch that changed it.
// Tickets therefore never repeat, and a lead on an older volume is detected by its lower epoch.
inline constexpr int kTicketBits = 24;
constexpr uint64_t EpochOf(uint64_t ticket) { return ticket >> kTicketBits; }

// "shard 1 at host:7450".
std::string DescribeShard(const ModelOptions& options, size_t shard);

// At start-up: whether `volume` can be the shard that `options` says.
absl::Status CheckVolumeFits(storage::Volume& volume, const ModelOptions& options);

// The part of a server's greeting that its label and its flags give.
peer::Greeting Introduce(const stored::VolumeLabel& label, const ModelOptions& options);

// Checks that `greeting` comes from follower `shard` of the lead whose label is `own`.
// InvalidArgument if flags disagree, and StateLost if either server has the wrong volume.
absl::Status CheckFollower(const peer::Greeting& greeting, size_t shard,
                           const stored::VolumeLabel& own, const ModelOptions& options);

// Copies into `shard` what a cluster's status shows of one `server`. A problem that `shard` already
// has stays.
void FillInShard(const v1::GetStatusResponse& server, v1::ShardStatus& shard);

// Lowers `status.copies` to the fewest copies that any of its shards has in sync. Does nothing
// without an arbiter.
void CountLeastCopies(const ModelOptions& options, v1::GetStatusResponse& status);

// Makes the status of one server into that of its cluster, by asking the others. Blocks briefly.
v1::GetStatusResponse GatherStatus(v1::GetStatusResponse own, const v1::GetStatusRequest& request,
                                   const ModelOptions& options, PeerLink& link);

}  // namespace stepwell::server
