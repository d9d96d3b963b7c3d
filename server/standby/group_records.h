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

// The arbiter's record of each shard's copies, and what was last read of them. Thread-safe. Errors
// are typed as Arbiter's are.
class GroupRecords {
 public:
  // A group whose id is 0 has yet to be founded.
  struct Reading {
    peer::Group group;
    std::string version;
  };

  // Both must outlive it.
  GroupRecords(Arbiter& arbiter, const ModelOptions& options);

  // These are about this server's own shard. The first does not block.
  std::string Describe() const { return arbiter_.Describe(options_.shard); }
  absl::StatusOr<Reading> Read() { return Read(options_.shard); }
  // Stores the group of `changed`, if the record is still as it was read.
  absl::Status Swap(Reading changed);

  // Reads the groups of the other shards that have been doubted lately, or not read for long.
  // Blocks.
  void Refresh();
  // These two do not block.
  void Doubt(uint32_t shard) ABSL_LOCKS_EXCLUDED(mu_);
  peer::Group Known(uint32_t shard) const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Shard {
    peer::Group group;
    std::string text;  // Of that, which saves parsing it again.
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
// Empty if it has no primary.
std::string PrimaryAddress(const peer::Group& group);
v1::ReplicationStatus::Role RoleIn(const peer::Group& group, uint64_t id);

}  // namespace stepwell::server
