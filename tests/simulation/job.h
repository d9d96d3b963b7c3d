// The job that every schedule trains, and how its values are put in and taken out.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/partition/staged_values.h"
#include "server/replica/reading.h"
#include "tests/simulation/world.h"

namespace stepwell::simulation {

inline constexpr const char* kModel = "m";
inline constexpr uint64_t kLastStep = 6;
// Every worker adds a tensor when the model is at this step.
inline constexpr uint64_t kGrowthStep = 2;

using Values = std::map<std::string, std::vector<float>>;

// The model at each step, as an undisturbed job on one server has it.
using History = std::map<uint64_t, Values>;

// AdamW with clipping, so that a step depends on state and on every shard's norm.
v1::ImportRequest NewModel(const std::string& name, uint32_t workers);
server::TensorListRef LateTensor();

// Adds a table on disk to a new model, so that rows pass through every step, record and read.
void AddTable(v1::ImportRequest& request);

// Fills in this server's part of every tensor, with numbers that depend on `salt`, and on the lead
// some rows of any table.
absl::Status Fill(server::StagedValues& values, uint64_t salt);

inline constexpr absl::StatusCode kStillWaiting = absl::StatusCode::kCancelled;

// A waiter that gives up at once, like a client that has timed out. Nothing else could run while a
// call waited.
server::Waiter Impatient();

// Runs `act` on the model, if the lead gets the message.
absl::Status OnModel(World& world, const std::function<absl::Status(server::Model&)>& act);
// The same for its job, which may have to be loaded.
absl::Status OnJob(World& world, const std::function<absl::Status(server::Job&)>& act);

// The two kinds of message in a push, whose values `fill` gives. A duplicate may arrive at any
// later time.
using Filler = std::function<absl::Status(server::StagedValues&)>;
absl::Status StageOn(World& world, size_t shard, const v1::Session& session, uint64_t sequence,
                     const Filler& fill);
class Incoming;
absl::StatusOr<Incoming> PushToLead(World& world, const v1::Session& session, const v1::Push& push,
                                    const Filler& fill);

// An update on its way from the shards, one at a time.
class Incoming {
 public:
  // Takes the lead's part.
  absl::Status Begin(server::Reading reading);
  bool complete(const World& world) const { return next_shard_ == world.shards(); }
  absl::Status FetchNext(World& world, Fate& fate);

  v1::Update::Header header;
  Values values;

 private:
  absl::Status Take(const server::PinnedTensors& part);
  absl::Status TakeRows(ChunkSource& source);

  size_t next_shard_ = 0;
};

}  // namespace stepwell::simulation
