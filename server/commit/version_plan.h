#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/partition/staged_values.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// What each shard gets of a version whose parts have been staged on the lead.
class VersionPlan {
 public:
  // `model` is the list of the version before. `parts` must outlive the plan. InvalidArgument if
  // they have no tensors, or two with one name.
  static absl::StatusOr<VersionPlan> Create(uint64_t version, std::span<StagedValues* const> parts,
                                            const TensorList& model, size_t shards);

  // The entry for that shard's log, without the requests' ids.
  const stored::Published& entry(size_t shard) const { return shards_[shard].entry; }
  // The size of that entry's chunks.
  uint64_t bytes(size_t shard) const { return shards_[shard].bytes; }
  // Takes the shard's next chunk out of its staged part. Null after the last.
  absl::StatusOr<BufferRef> Next(size_t shard);

 private:
  // A tensor of one part, or a chunk of it.
  struct Source {
    StagedValues* part = nullptr;
    uint32_t tensor = 0;
    size_t chunk = 0;
  };

  struct Shard {
    stored::Published entry;
    std::vector<Source> chunks;
    size_t taken = 0;
    uint64_t bytes = 0;
  };

  void Add(const v1::Tensor& placed, Source source);

  std::vector<Shard> shards_;
};

}  // namespace stepwell::server
