#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "server/model/context.h"

namespace stepwell::server {

// A follower's records of one model. Each is named by the ticket of the state that it holds, so
// its values never change. Only the lead knows which are the snapshot and the checkpoints.
// Thread-safe; every call blocks on I/O.
class PartStore {
 public:
  PartStore(Context& context, uint64_t model) : context_(context), model_(model) {}

  // The models that have records or a journal.
  static absl::StatusOr<std::set<uint64_t>> ListModels(storage::Volume& volume);

  // StateLost if there is no such record, since the lead names only those that were written.
  absl::StatusOr<storage::LoadedRecord> Load(uint64_t record) const;

  // Writes the record that the manifest's ticket names, unless it is there already and would free
  // as much of the journal.
  absl::Status Save(const stored::Manifest& manifest, ChunkSource& chunks) const;

  // Frees the journal that `snapshot` includes, and the records before `bound` that are not `kept`.
  absl::Status Prune(uint64_t snapshot, const std::set<uint64_t>& kept, uint64_t bound) const;

  // Removes that record, if it is there.
  absl::Status Remove(uint64_t record) const;
  // Removes every record, and the journal.
  absl::Status RemoveAll() const;

 private:
  std::string Prefix() const;
  std::string Key(uint64_t record) const;

  Context& context_;
  const uint64_t model_;
};

}  // namespace stepwell::server
