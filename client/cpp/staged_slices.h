#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/payload.h"
#include "stepwell/v1/tensor.pb.h"
#include "tensor/dtype.h"

namespace stepwell {
inline namespace client {

// Fills `target`, whose elements are `held`, from `data`, whose elements are `sent`. Those are the
// same type, or else floats that are held as float32.
void StoreElements(Payload& data, DType sent, DType held, std::span<std::byte> target);

// Slices that wait for the end of their update, so that an update that fails changes nothing. They
// take as much memory as they did on the wire.
class StagedSlices {
 public:
  // Takes the slice's bytes, which `data` must have. `target` is the elements that it covers, as
  // StoreElements takes them, and must not change before Apply. Refuses a malformed delta.
  absl::Status Add(const v1::Slice& slice, Payload& data, DType held, std::span<std::byte> target);

  // Whether every delta so far has given the result that its checksum names.
  bool fits() const { return fits_; }

  // Writes them all to their targets. Only if they fit.
  void Apply();

 private:
  struct Staged {
    std::span<std::byte> target;
    DType held;
    DType sent;
    size_t count;
    bool is_delta;
    std::vector<std::byte> bytes;
  };

  // A copy of the target as the server sent it, which is what a delta starts from.
  std::span<std::byte> CopyAsSent(const Staged& staged);

  std::vector<Staged> staged_;
  std::vector<std::byte> scratch_;
  bool fits_ = true;
};

}  // namespace client
}  // namespace stepwell
