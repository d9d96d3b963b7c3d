#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

class Catalog;

struct BackupOptions {
  std::string destination;  // s3://BUCKET/PREFIX, or a directory. Empty for no backups.
  absl::Duration every = absl::Minutes(5);  // Zero for only when asked.
  int keep = 12;
  // Whether a bucket on another machine may be reached without TLS.
  bool insecure = false;
};

// Backs up the models of a catalog, when that is due and when it is asked to. Thread-safe.
class Backups {
 public:
  // Checks the options, and starts a thread for the backups. `series` must be the same for all the
  // copies of a lead and through their restarts, and differ for any other server. `catalog` must
  // outlive the result.
  static absl::StatusOr<std::unique_ptr<Backups>> Start(Catalog& catalog,
                                                        const BackupOptions& options,
                                                        uint64_t series);
  virtual ~Backups() = default;

  // Gives up the backup that is under way, within about a second, and takes no more.
  virtual void Stop() = 0;

  // These handle the calls that take and list backups, in service.proto. They block.
  virtual absl::StatusOr<v1::Backup> Create() = 0;
  virtual absl::StatusOr<v1::ListBackupsResponse> List() = 0;

  // Does not block.
  virtual v1::BackupStatus Status() const = 0;
};

}  // namespace stepwell::server
