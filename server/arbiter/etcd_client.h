#pragma once

#include <google/protobuf/message_lite.h>

#include <atomic>
#include <deque>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "proto/channel.h"
#include "server/arbiter/arbiter.h"
#include "server/net/host_port.h"

namespace stepwell::server {

// Makes unary calls to whichever member of an etcd cluster answers, and logs in when it has to.
// Thread-safe.
class EtcdClient {
 public:
  using Message = google::protobuf::MessageLite;

  struct Outcome {
    // Unavailable if the request may have been carried out. After any other error it has not been.
    absl::Status status;
    // Whether another member failed first, and may also have carried out the request.
    bool repeated = false;
  };

  // Checks the files that the options name, and connects to nothing yet. `members` must not be
  // empty.
  static absl::StatusOr<std::unique_ptr<EtcdClient>> New(const std::vector<HostPort>& members,
                                                         const ArbiterOptions& options);

  // Blocks for no longer than the options' patience. It tries the members in turn, so the request
  // must be safe to repeat. If a silent member uses up the time, the next call starts with the
  // member after it.
  Outcome Call(const char* method, const Message& request, Message& response);

 private:
  explicit EtcdClient(const ArbiterOptions& options);

  absl::Status CallMember(const Channel& member, const char* method, const Message& request,
                          Message& response, absl::Time deadline);
  // Returns a new token, or an empty one if authentication is off.
  absl::StatusOr<std::string> LogIn(const Channel& member, absl::Time deadline) const;

  std::optional<std::string> token() const;
  void set_token(std::optional<std::string> token);

  const std::filesystem::path login_file_;
  const absl::Duration patience_;
  std::deque<Channel> members_;
  std::atomic<size_t> preferred_ = 0;
  mutable absl::Mutex mu_;
  std::optional<std::string> token_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
