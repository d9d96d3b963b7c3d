#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "stepwell/peer/standby.pb.h"

namespace stepwell::server {

// The way from one copy of a shard to another. A shipment's parcels arrive in order and at most
// once, but perhaps only some of them, and perhaps long after it has failed. Thread-safe.
class StandbyLink {
 public:
  // For one thread; calls block. Destroying it before Finish breaks it off.
  class Shipment {
   public:
    virtual ~Shipment() = default;
    virtual absl::Status Add(const peer::Parcel& parcel) = 0;
    virtual absl::StatusOr<peer::Answer> Finish(const peer::Parcel& last) = 0;
  };

  virtual ~StandbyLink() = default;

  // A shipment that may take any time. It must not outlive the link.
  virtual std::unique_ptr<Shipment> Begin() = 0;
  // A shipment of one small parcel, which waits behind no other, and for no longer than `patience`.
  virtual absl::StatusOr<peer::Answer> Ask(const peer::Parcel& parcel, absl::Duration patience) = 0;
  // Makes every shipment fail, now and from now on. Does not block.
  virtual void Cancel() = 0;
};

// Does not block.
using Dial = std::function<std::unique_ptr<StandbyLink>(const std::string& address)>;

}  // namespace stepwell::server
