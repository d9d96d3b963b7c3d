#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "server/replica/context.h"
#include "server/replica/turnstile.h"
#include "stepwell/peer/peer.pb.h"
#include "storage/volume/model_folder.h"

namespace stepwell::server {

inline constexpr uint32_t kMostFilePartBytes = uint32_t{4} << 20;

// Keeps the record `key` from being freed. Null if it is missing or damaged. Blocks.
absl::StatusOr<std::unique_ptr<storage::HeldRecord>> HoldIfIntact(storage::ModelFolder& folder,
                                                                  const std::string& key);

// The records of one model that a follower keeps while its lead reads them for a backup. It lets
// them go if the lead falls silent. Thread-safe; calls block.
class HeldRecords {
 public:
  // `folder` must outlive it.
  HeldRecords(Context& context, storage::ModelFolder& folder);

  // These carry out peer.proto's requests of the same names. A record that is missing or damaged is
  // not listed.
  absl::Status Hold(const peer::Request::Hold& hold, peer::Response& response);
  absl::Status ReadFile(const peer::Request::ReadFile& part, peer::Response& response);

 private:
  void Expire();

  storage::ModelFolder& folder_;
  Turnstile turnstile_;  // Guards the next two members.
  std::map<uint64_t, std::unique_ptr<storage::HeldRecord>> records_;
  absl::Time used_at_;
  Alarm expiry_;
};

}  // namespace stepwell::server
