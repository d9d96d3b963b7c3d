#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/partition/blob.h"
#include "server/replica/context.h"
#include "server/replica/reading.h"
#include "stepwell/stored/records.pb.h"
#include "storage/volume/model_folder.h"

namespace stepwell::server {

// One model's blobs. Each is named after the push that it was sent for, so whether that push may
// yet come is known even after a restart. Thread-safe; every call blocks on I/O.
class BlobStore {
 public:
  BlobStore(Context& context, std::shared_ptr<storage::ModelFolder> folder)
      : context_(context), folder_(std::move(folder)) {}

  // Returns a writer for the contents that push `sequence` of `session` will need. A model that is
  // being created has an empty session. Fails if the disk has no room for them.
  absl::StatusOr<BlobWriter> NewWriter(const v1::Session& session, uint64_t sequence,
                                       const Attachments& attachments) const;

  // Copies a blob to the standbys. Call it after the blob commits, and before the push that needs
  // it.
  absl::Status Replicate(const v1::Session& session, uint64_t sequence) const;

  // Fills in where the contents of a push's attachments are. InvalidArgument if some were not sent.
  absl::Status Locate(const v1::Session& session, v1::Push& push) const;

  // Makes `reading` list the attachments that `request` asks for, and end with their contents.
  absl::Status AddContents(const stored::ModelHeader& header, const v1::PullRequest& request,
                           Reading& reading) const;

  absl::StatusOr<std::vector<std::string>> List() const;
  // Removes the blobs in `keys` that are not `needed`, except those whose push a worker may still
  // send. `current` must have been read after `keys` were listed.
  absl::Status Prune(const std::vector<std::string>& keys, const std::set<std::string>& needed,
                     const stored::ModelHeader& current) const;

 private:
  Context& context_;
  const std::shared_ptr<storage::ModelFolder> folder_;
};

// Whether `request` wants some attachments, and no tensors.
inline bool WantsOnlyContents(const v1::PullRequest& request) {
  return !request.contents().names().empty() || !request.contents().own().empty();
}

}  // namespace stepwell::server
