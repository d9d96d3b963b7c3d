#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// What the rest of a server needs to know of standbys, its own and the other shards'. Thread-safe.
// Only Confirm blocks.
class Copies {
 public:
  virtual ~Copies() = default;

  // Succeeds if this server was still its shard's primary at some moment during the call, so that
  // what it has is current. Otherwise it is Unavailable.
  virtual absl::Status Confirm() = 0;

  // The address of a shard's primary, as last heard. Empty if none has been.
  virtual std::string PrimaryOf(uint32_t shard) const = 0;
  // Has the arbiter asked about a shard again soon.
  virtual void Doubt(uint32_t shard) = 0;

  virtual v1::ReplicationStatus Status() const = 0;
  // Fills in the fields that are about copies.
  virtual void Describe(v1::GetClusterResponse& cluster) = 0;
};

// How many copies are in sync, counting the primary.
inline uint32_t CopiesInSync(const v1::ReplicationStatus& status) {
  return std::ranges::count_if(status.copies(), [](const v1::ReplicationStatus::Copy& copy) {
    return copy.role() != v1::ReplicationStatus::ROLE_CATCHING_UP;
  });
}

}  // namespace stepwell::server
