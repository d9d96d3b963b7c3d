// Writing a replica's state to a record, and reading one without loading it. Every call blocks.

#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "server/partition/row_query.h"
#include "server/replica/context.h"
#include "server/tables/table_set.h"
#include "stepwell/peer/peer.pb.h"
#include "storage/volume/model_folder.h"

namespace stepwell::server {

// One state of a replica, held still while it is written out.
struct Image {
  stored::Manifest manifest;
  std::unique_ptr<ChunkSource> chunks;
  std::unique_ptr<RowCapture> rows;
  uint64_t bytes = 0;  // About the most that writing it takes.
  // The values of these counts in Replica::Summary when the state was captured.
  uint64_t changes = 0;
  uint64_t logged_bytes = 0;
};

absl::Status SaveRecord(storage::ModelFolder& folder, uint64_t record, Image image);

// A record that the catalog or the lead names must exist. AsLoss therefore turns NotFound into
// StateLost, and so do the two functions after it.
absl::Status AsLoss(const absl::Status& status, const Context& context);
absl::StatusOr<stored::Manifest> DescribeRecord(Context& context, storage::ModelFolder& folder,
                                                uint64_t record);

// Opens a record for sending to a client. If `manifest` is given, it gets the record's manifest.
absl::StatusOr<PinnedTensors> PinRecord(Context& context,
                                        const std::shared_ptr<storage::ModelFolder>& folder,
                                        const peer::Request::Open& wanted,
                                        stored::Manifest* manifest = nullptr);

v1::Version VersionOf(const stored::ModelHeader& header, const TensorList& tensors);

// On the lead: refuses a scan that the model, whose header is `header`, could not answer in full.
// Otherwise returns the header of the answer, without a claim.
absl::StatusOr<v1::Update::Header> BeginScan(const v1::PullRequest::Scan& scan,
                                             const stored::ModelHeader& header,
                                             const TensorList& tensors);

}  // namespace stepwell::server
