#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/connection.h"
#include "stepwell/tensors.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// What a client last published, which its next deltas start from. Thread-safe.
class PublishedCopies {
 public:
  struct Copy {
    std::string dtype;
    Shape shape;
    std::vector<std::byte> bytes;
  };
  // One part of a version, by the tensors' names.
  using Copies = absl::flat_hash_map<std::string, Copy>;

  // Removes them, so that a call has them to itself. Empty if there are none.
  Copies Take(const std::string& model, uint32_t part);
  void Put(const std::string& model, uint32_t part, Copies copies);
  void Forget(const std::string& model);

 private:
  absl::Mutex mu_;
  std::map<std::string, std::map<uint32_t, Copies>> models_ ABSL_GUARDED_BY(mu_);
};

// Writes the last frame of a Publish call, and returns the version once the server has made it.
absl::StatusOr<uint64_t> ConcludePublish(Call& call, const v1::PublishRequest& last, Wait& wait);

}  // namespace client
}  // namespace stepwell
