// The connection to a server, as clients and other servers make it.

#pragma once

#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "proto/credentials.h"

namespace grpc {
class Channel;
class ClientContext;
}  // namespace grpc

namespace stepwell {

// A call may say which shard it is for. Any other answers Unavailable, as the wrong server.
inline constexpr const char* kShardHeader = "stepwell-shard";

// Whether HOST:PORT names this host, without resolving the name: localhost, 127.0.0.0/8, [::1],
// 0.0.0.0 or [::].
bool IsLoopback(const std::string& address);

// A channel that reconnects by itself, and follows its name to another machine. Thread-safe.
class Channel {
 public:
  Channel(std::string address, Credentials credentials);

  std::string address() const;
  std::shared_ptr<grpc::Channel> get() const;

  // Advice to append to an error message, if the channel is down and goes through an HTTP proxy.
  // Otherwise empty.
  std::string ProxyAdvice() const;

  // Puts the token, if there is one, on a call.
  void Sign(grpc::ClientContext& call) const;

  // Replaces the gRPC channel, at most once a second, so that the name is resolved and the
  // certificates are read again. Call it when the wrong server answers, or none. By itself, gRPC
  // resolves a name again only if a connection breaks, and up to two minutes after a failed lookup.
  void LookUpAgain();
  // Later calls go to `address`.
  void MoveTo(const std::string& address);

 private:
  const Credentials credentials_;
  mutable absl::Mutex mu_;
  std::string address_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mu_);
  absl::Time made_at_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell
