#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "stepwell/peer/standby.pb.h"

namespace stepwell::server {

// The connection from one copy of a shard to another. A shipment's parcels arrive in order and at
// most once. If a shipment fails, some of its parcels may still arrive, even much later.
// Thread-safe.
class StandbyLink {
 public:
  // For one thread; calls block. Destroying a shipment before Finish aborts it.
  class Shipment {
   public:
    virtual ~Shipment() = default;
    virtual absl::Status Add(const peer::Parcel& parcel) = 0;
    virtual absl::StatusOr<peer::Answer> Finish(const peer::Parcel& last) = 0;
  };

  virtual ~StandbyLink() = default;

  // Begins a shipment that has no deadline. It must not outlive the link.
  virtual std::unique_ptr<Shipment> Begin() = 0;
  // Sends one small parcel without queueing behind other shipments. Fails after `patience`.
  virtual absl::StatusOr<peer::Answer> Ask(const peer::Parcel& parcel, absl::Duration patience) = 0;
  // Makes every shipment fail, now and from now on. Does not block.
  virtual void Cancel() = 0;
};

// Makes a link to the copy at `address`. Does not block.
using Dial = std::function<std::unique_ptr<StandbyLink>(const std::string& address)>;

}  // namespace stepwell::server
