// The protocol without a client, for schedules that the client would never produce: truncated
// streams, lost replies, duplicates, stalled readers and malformed frames. Messages are written in
// protobuf's text format.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "tests/e2e/tensors.h"

namespace stepwell::testing {

// A whole update, in float32.
struct RawUpdate {
  uint64_t generation = 0;
  uint64_t step = 0;
  uint64_t outcome_step = 0;
  bool applied = false;
  // Optimizer state is named like "w/exp_avg". Only updates that list every tensor are understood.
  Tensors tensors;
  std::map<std::string, uint64_t> steps;
};

// One call, on a connection of its own that buffers next to nothing. It is never retried.
class RawCall {
 public:
  // `method` is one of ParameterServer's, or a full path that starts with a slash.
  RawCall(const std::string& address, const std::string& method);
  RawCall(RawCall&&) noexcept;
  // Cancels the call, as a client that crashes does.
  ~RawCall();

  // Sends a request, with `data` as its data field. A call that has ended ignores it.
  RawCall& Send(const std::string& text, std::span<const float> data = {});
  RawCall& SendBytes(const std::string& bytes);

  // The next response, on one line. Once the call has ended, its status, or Unknown if that is OK.
  absl::StatusOr<std::string> Read();
  absl::StatusOr<std::string> ReadBytes();

  // Reads up to an update's first frame, and leaves the server waiting to send the others.
  absl::Status BeginUpdate();
  // Reads up to an update's last frame.
  absl::StatusOr<RawUpdate> ReadUpdate();

  // Closes this side, discards what is still to come, and returns the call's status.
  absl::Status Finish();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// A session in a model that exists. Making one fences the worker's earlier session.
class RawWorker {
 public:
  explicit RawWorker(std::string address, const std::string& worker = "0");

  // Starts a call, with this session added to its first message.
  RawCall Start(const std::string& method, const std::string& text,
                std::span<const float> data = {}) const;

  // Sends a push of one frame on a new stream, and waits for the answer.
  absl::StatusOr<RawUpdate> Push(const std::string& text, std::span<const float> data = {}) const;

 private:
  std::string address_;
  std::string session_;
};

}  // namespace stepwell::testing
