#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {

// One end of the two pipes that carry a Step stream's messages on one host, with no other thread in
// between. SharedMemory in service.proto has the rules. Not thread-safe.
class MessagePipes {
 public:
  // How a call waits: it asks `goes_on` after each `pause`, and whenever `alert` is readable.
  struct Patience {
    absl::Duration pause;
    absl::FunctionRef<bool()> goes_on;
    int alert = -1;
  };

  // For a server, which must ignore SIGPIPE: new pipes, which it describes in `offer`.
  static absl::StatusOr<std::unique_ptr<MessagePipes>> Create(v1::SharedMemory& offer);
  // For a client that has attached to the offer's memory.
  static absl::StatusOr<std::unique_ptr<MessagePipes>> Attach(const v1::SharedMemory& offer);

  MessagePipes(const MessagePipes&) = delete;
  MessagePipes& operator=(const MessagePipes&) = delete;
  ~MessagePipes();

  // The next message, which lasts until the next Read. It is ResourceExhausted if it is too large.
  // Both also fail if the other end has gone or patience has run out. After any failure the pipes
  // are of no further use.
  absl::StatusOr<std::string_view> Read(const Patience& patience);
  [[nodiscard]] bool Write(std::string_view message, const Patience& patience);

 private:
  MessagePipes(int in, int out) : in_(in), out_(out) {}

  bool Await(bool to_write, const Patience& patience) const;
  // Reads until `received_` has that many bytes from `next_` on.
  bool Receive(size_t bytes, const Patience& patience);

  const int in_;
  const int out_;
  std::string received_;
  size_t next_ = 0;  // Read has yet to return the bytes from `next_` to `end_`.
  size_t end_ = 0;
};

}  // namespace stepwell
