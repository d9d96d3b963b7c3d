#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "stepwell/peer/standby.pb.h"
#include "storage/log/log.h"

namespace stepwell::storage {

class ModelFolder;

// Keeps other servers' volumes like this one. Each call returns once that part of the volume is
// durable, as it now stands, on every server that could take this one's place. A failure leaves
// that in doubt, and is Unavailable. Thread-safe.
class Mirror {
 public:
  virtual ~Mirror() = default;

  virtual absl::Status CopyLabel() = 0;
  virtual absl::Status CopyFolder(ModelFolder& folder, peer::Tidying tidying) = 0;
  // These two are much quicker than CopyFolder. They copy only one new record, or only the durable
  // frames of one log.
  virtual absl::Status CopyRecord(ModelFolder& folder, const std::string& key) = 0;
  virtual absl::Status CopyLog(ModelFolder& folder, uint64_t timeline,
                               const std::shared_ptr<Log>& log) = 0;
};

}  // namespace stepwell::storage
