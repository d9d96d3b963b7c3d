#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/arbiter/arbiter.h"
#include "server/replica/options.h"
#include "stepwell/peer/standby.pb.h"

namespace stepwell::server {

// Reads and writes the arbiter's record of each shard's copies, and caches what it last saw.
// Thread-safe. Errors have the same codes as Arbiter's.
class GroupRecords {
 public:
  // The group's id is 0 if the arbiter has no record yet.
  struct Reading {
    peer::Group group;
    std::string version;
  };

  // Both arguments must outlive this object.
  GroupRecords(Arbiter& arbiter, const ModelOptions& options);

  // These three are about this server's own shard. Read and Swap block.
  std::string Describe() const { return arbiter_.Describe(options_.shard); }
  absl::StatusOr<Reading> Read() { return Read(options_.shard); }
  // Stores the group of `changed`, if the record is still as it was read.
  absl::Status Swap(Reading changed);

  // Reads again the record of each other shard that was doubted recently, or has not been read for
  // a while. Blocks.
  void Refresh();

  // The rest do not block.

  // Has Refresh read that shard's record for the next few seconds.
  void Doubt(uint32_t shard) ABSL_LOCKS_EXCLUDED(mu_);
  // The group as it was last read or stored, and the address of its primary.
  peer::Group Known(uint32_t shard) const ABSL_LOCKS_EXCLUDED(mu_);
  std::string KnownPrimary(uint32_t shard) const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Shard {
    peer::Group group;
    std::string text;  // The JSON of `group`, so that an unchanged record is not parsed again.
    absl::Time doubted_at;
    absl::Time read_at;
  };

  absl::StatusOr<Reading> Read(uint32_t shard);
  void Note(uint32_t shard, const peer::Group& group, const std::string& text)
      ABSL_LOCKS_EXCLUDED(mu_);

  Arbiter& arbiter_;
  const ModelOptions& options_;
  mutable absl::Mutex mu_;
  std::vector<Shard> shards_ ABSL_GUARDED_BY(mu_);
};

// Null if the group has no such copy.
const peer::Group::Copy* FindCopy(const peer::Group& group, uint64_t id);
// Empty if the group has no primary.
std::string PrimaryAddress(const peer::Group& group);
// ROLE_CATCHING_UP also if the group has no such copy.
v1::ReplicationStatus::Role RoleIn(const peer::Group& group, uint64_t id);

}  // namespace stepwell::server
