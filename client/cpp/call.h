#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "google/protobuf/message_lite.h"
#include "proto/payload.h"

namespace stepwell {
inline namespace client {

// For an answer that the protocol does not allow.
template <typename... Parts>
absl::Status BrokenProtocol(const Parts&... parts) {
  return absl::InternalError(absl::StrCat("the server broke the protocol: ", parts...));
}

// One RPC of any kind, as two streams of frames that the calling thread drives. A wait that passes
// its deadline is Timeout, a broken connection is Unavailable, and any other error is the server's.
// After an error a call is of no further use.
class Call {
 public:
  using Message = google::protobuf::MessageLite;

  // Cancels the call if it has not ended, and blocks until nothing is borrowed.
  virtual ~Call() = default;

  // These two add to the data of the next frame, as FrameEncoder's methods of the same names do.
  // Borrowed bytes must stay as they are until GiveBack has succeeded or the call is destroyed.
  virtual void Borrow(std::span<const std::byte> bytes) = 0;
  virtual std::span<std::byte> Extend(size_t size) = 0;

  // How much more data the next frame should take.
  virtual size_t room() const = 0;

  // Whether frames' data goes through shared memory instead of the socket.
  virtual bool shares_memory() const { return false; }

  // Starts to send `header` with the data added, once the previous frame has gone.
  virtual absl::Status Write(const Message& header, absl::Time deadline) = 0;

  // Like Write, and then closes the client's side of the stream.
  virtual absl::Status WriteLast(const Message& header, absl::Time deadline) = 0;

  // Receives a frame. Its data stays in payload() until the next Read.
  virtual absl::Status Read(Message& header, absl::Time deadline) = 0;
  virtual Payload& payload() = 0;

  // Waits until the frames that were written no longer borrow the caller's memory. False if the
  // write failed or the deadline passed.
  [[nodiscard]] virtual bool GiveBack(absl::Time deadline) = 0;

  // Lets the server end a call whose answer is complete, so that it does not see a cancellation.
  virtual void AwaitEnd(absl::Time deadline) = 0;

  // Returns Unavailable if the server is no longer its shard's primary. It is for a caller that has
  // waited for `waited` outside this call, as on a pipe. The call's own waits check this
  // themselves.
  virtual absl::Status CheckServer(absl::Duration waited) = 0;

  // Makes every wait fail, now or later. This alone may be called from another thread.
  virtual void Cancel() = 0;
};

// Writes the last frame of a call that has one answer, reads that, and lets the call end.
inline absl::Status Conclude(Call& call, const Call::Message& last, Call::Message& answer,
                             absl::Time deadline) {
  RETURN_IF_ERROR(call.WriteLast(last, deadline));
  RETURN_IF_ERROR(call.Read(answer, deadline));
  call.AwaitEnd(deadline);
  return absl::OkStatus();
}

}  // namespace client
}  // namespace stepwell
