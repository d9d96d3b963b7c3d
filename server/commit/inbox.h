#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "server/partition/staged_values.h"
#include "stepwell/peer/peer.pb.h"

namespace stepwell::server {

// A follower's parts of the pushes to one model: the latest from each session. It does not check
// the sessions, because only the lead knows them. If a part is lost, the worker sends its push
// again. Not thread-safe.
class Inbox {
 public:
  void Put(const v1::Session& session, uint64_t sequence, std::unique_ptr<StagedValues> values);

  // Unavailable if the push is not here, or whatever kept it from being stored.
  absl::StatusOr<std::unique_ptr<StagedValues>> Take(
      const peer::Request::PrepareStep::Member& member);

  // Drops the pushes that no round can take any more.
  void Prune(const peer::Request::Prune& prune);

  void Clear() { pushes_.clear(); }

 private:
  struct Push {
    uint64_t sequence = 0;
    std::unique_ptr<StagedValues> values;
  };

  std::map<std::pair<std::string, uint64_t>, Push> pushes_;  // By worker and session.
};

}  // namespace stepwell::server
