#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/rpc/calls.h"
#include "tests/fuzz/targets/requests.h"
#include "tests/fuzz/targets/small_disk.h"

namespace stepwell::fuzz {

// A server that is alone, on a SmallDisk. It works only on the calling thread, and its clock stands
// still unless it is moved.
class SmallServer {
 public:
  // By the names of the models.
  using Hashes = std::map<std::string, uint64_t>;

  // Enough for every seed, and too little for an input to be slow.
  static constexpr uint64_t kMemory = uint64_t{32} << 20;

  // `observer` must outlive the server.
  explicit SmallServer(server::Observer& observer, uint64_t memory = kMemory);

  server::Catalog& catalog() { return *catalog_; }
  // It knows each model as of the last HashModels.
  Repairer& repairer() { return repairer_; }

  // Serves one call of the method that takes requests of that `kind`.
  absl::Status Call(uint8_t kind, server::FrameStream::RawRead read,
                    server::FrameStream::RawWrite write);

  // Loses what was not synced, and starts the server again.
  void CutPower();
  void PassTime(absl::Duration time);

  std::vector<std::shared_ptr<server::Model>> Models() const;
  // Each hash covers a model's step, job, attachments, values, optimizer state and rows.
  Hashes HashModels();

 private:
  server::Observer& observer_;
  Repairer repairer_;
  absl::Time now_ = absl::UnixEpoch();
  server::ModelOptions options_;
  SmallDisk disk_;
  std::unique_ptr<server::Catalog> catalog_;
  std::unique_ptr<server::Service> service_;
};

// One message, as a call reads it.
grpc::ByteBuffer BufferOf(const std::string& message);

}  // namespace stepwell::fuzz
