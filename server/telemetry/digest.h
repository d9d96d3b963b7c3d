// What both the scrape and the status page work out from an Overview.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "server/replica/overview.h"
#include "server/telemetry/activity.h"

namespace stepwell::server {

// The reserved memory, under the name of each purpose.
std::array<std::pair<const char*, uint64_t>, 6> MemoryByPurpose(const Overview& overview);

// Drops the models and parts whose names do not start with `prefix`, and all but `most` of the
// rest. Those that have a problem are kept first, so that their alerts fire. Next come those that
// have workers at work, by the whole minutes since they last stepped, and then the newest, so that
// the choice does not change from step to step. Returns how many it dropped for want of room.
size_t KeepModels(Overview& overview, const std::string& prefix, size_t most);

// Whether this server could not load the model. One that is loaded has a problem only if another
// shard has lost its part.
bool IsQuarantined(const v1::ModelStatus& model);

// Whether a round is open, and needs a push from `worker`.
bool IsAwaited(const ModelOverview& model, const v1::WorkerStatus& worker);

// How many more workers must join before the model can step.
uint64_t AbsentWorkers(const v1::ModelStatus& model);

// "primary", "in_sync" or "catching_up".
std::string RoleLabel(v1::ReplicationStatus::Role role);

// Whether the server has an arbiter, and is not its shard's primary.
bool IsStandby(const Overview& overview);

// Whether backups are this server's job now. Other servers may have the same flags.
bool TakesBackups(const Overview& overview);

// How the table's values are held, as users write it: "f32", "f16" or "bf16".
std::string DtypeLabel(const v1::TableStatus& table);

// The upper bounds of the buckets of TableStatus.lookups, in seconds.
inline constexpr std::array kLookupSecondsEdges = {0.0001, 0.0002, 0.0004, 0.0008, 0.0016,
                                                   0.0032, 0.0064, 0.0128, 0.0256, 0.0512,
                                                   0.1024, 0.2048, 0.4096, 0.8192};
using LookupTimings = Distribution<kLookupSecondsEdges>;

// How long the table's lookups have taken. Counts that the status lacks are zero.
LookupTimings LookupTimingsOf(const v1::TableStatus& table);

}  // namespace stepwell::server
