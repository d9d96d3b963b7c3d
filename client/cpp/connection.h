#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/grpc_call.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {

// The time that one of the user's calls has, over all its RPCs and their retries.
struct Wait {
  absl::Time deadline;
  // From the server's latest Waiting message. Empty if the server is not waiting for anyone.
  std::string reason;
};

// A channel to one server, which reconnects by itself. Thread-safe.
class Connection {
 public:
  // Unavailable if nothing at `address` answers in time.
  static absl::StatusOr<std::shared_ptr<const Connection>> Open(const std::string& address,
                                                                const ConnectOptions& options);

  Connection(std::string address, const ConnectOptions& options);

  const std::string& address() const { return address_; }

  Transport transport() const { return transport_; }

  Wait StartWait() const;

  std::unique_ptr<Call> Start(const std::string& method) const {
    return StartGrpcCall(channel_, method);
  }

  // Repeats `attempt` while it is Unavailable. At the deadline, the Timeout says who was awaited.
  absl::Status Retry(Wait& wait, absl::FunctionRef<absl::Status()> attempt) const;

  // One attempt at a unary RPC.
  absl::Status TryAsk(const std::string& method, const Call::Message& request,
                      Call::Message& response, const Wait& wait) const;

  // A unary RPC, with retries.
  absl::Status Ask(const std::string& method, const Call::Message& request, Call::Message& response,
                   Wait wait) const;

 private:
  absl::Status DescribeTimeout(const Wait& wait, const absl::Status& last_failure) const;

  const std::string address_;
  const absl::Duration timeout_;
  const Transport transport_;
  const std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace client
}  // namespace stepwell
