#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"

namespace stepwell::server {

// Objects that are written once, under keys of the form FOLDER/NAME. Only a bounded part of an
// object is in memory at a time.
//
// Thread-safe, and every call blocks. Errors are typed by their code:
//   NotFound           there is no such object
//   InvalidArgument    the store refuses the request, or does not exist
//   ResourceExhausted  it is full
//   Cancelled          the `cancelled` of OpenObjectStore has been notified
//   Unavailable        any other failure, after any retries
class ObjectStore {
 public:
  // These are called once for each piece of an object, in order. If one fails, the transfer fails
  // with its error.
  using Source = absl::FunctionRef<absl::Status(std::span<std::byte> next)>;
  using Sink = absl::FunctionRef<absl::Status(std::span<const std::byte> next)>;
  // Sizes, by NAME.
  using Listing = std::map<std::string, uint64_t>;

  virtual ~ObjectStore() = default;

  // The object is durable on return. After a failure it is whole or absent.
  virtual absl::Status Put(const std::string& key, uint64_t bytes, Source source) = 0;
  // Reads an object whose size is known from a listing. DataLoss if it is shorter.
  virtual absl::Status Get(const std::string& key, uint64_t bytes, Sink sink) = 0;
  // The objects in `folder` whose names start with `prefix`. The list may include a partial object
  // that a crash left, whose name has a further suffix that starts with a dot.
  virtual absl::StatusOr<Listing> List(const std::string& folder, const std::string& prefix) = 0;
  // Durable on return. The object need not exist.
  virtual absl::Status Remove(const std::string& key) = 0;
};

// Opens the store at s3://BUCKET/PREFIX, or in a directory. It checks the settings, but does not
// contact the store. A bucket on another machine needs TLS unless `insecure`. Calls end within
// about a second once `cancelled` is notified, which must outlive the store.
absl::StatusOr<std::unique_ptr<ObjectStore>> OpenObjectStore(const std::string& location,
                                                             bool insecure,
                                                             const absl::Notification& cancelled);

}  // namespace stepwell::server
