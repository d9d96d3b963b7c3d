#include "client/cpp/routes.h"

#include <grpcpp/channel.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/client_credentials.h"
#include "proto/edition.h"
#include "proto/error_detail.h"

namespace stepwell {
inline namespace client {
namespace {

// While a call has waited longer than this, the client asks all the servers for the layout, at this
// interval.
constexpr absl::Duration kLongWait = absl::Milliseconds(500);
// However many calls fail, the servers are asked no more often than this.
constexpr absl::Duration kGapAfterFailure = absl::Milliseconds(200);
constexpr absl::Duration kAnswerTime = absl::Seconds(5);
// A server that no answer has listed for this long is forgotten. It has probably been replaced, as
// spot machines are.
constexpr absl::Duration kForgetAfter = absl::Minutes(10);

absl::Status CheckIsHostAndPort(const std::string& address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon != 0 && colon != std::string::npos && IsPrintable(address) &&
      address.find_first_of("/ ") == std::string::npos &&
      absl::SimpleAtoi(address.substr(colon + 1), &port) && port > 0 && port <= 65535) {
    return absl::OkStatus();
  }
  return InvalidArgument("the address ", Quoted(address),
                         " is not HOST:PORT, such as 127.0.0.1:7450");
}

// One server, whatever its role, until `closing` is set.
class ToServer final : public Destination {
 public:
  ToServer(std::shared_ptr<Channel> channel, const std::atomic<bool>& closing)
      : channel_(std::move(channel)), closing_(closing) {}

  absl::StatusOr<std::shared_ptr<Channel>> Choose() override { return channel_; }
  bool may_be_left() const override { return true; }
  absl::Status Check(absl::Duration /*waited*/) override {
    return closing_ ? Unavailable("the client is closing") : absl::OkStatus();
  }
  void NoteFailure(const absl::Status& /*status*/) override {}

 private:
  const std::shared_ptr<Channel> channel_;
  const std::atomic<bool>& closing_;
};

}  // namespace

// A shard's primary, for as long as its term lasts.
class Routes::ToShard final : public Destination {
 public:
  ToShard(Routes& routes, size_t shard) : routes_(routes), shard_(shard) {}

  absl::StatusOr<std::shared_ptr<Channel>> Choose() override {
    const Route route = routes_.Find(shard_);
    term_ = route.term;
    if (route.channel.ok()) return route.channel;
    // Report Unavailable, so that the call is retried: a push may be in doubt, and another address
    // may lead to this primary.
    const absl::Status status = Unavailable(route.channel.status().message());
    NoteFailure(status);
    return status;
  }

  bool may_be_left() const override { return routes_.has_arbiter(); }

  absl::Status Check(absl::Duration waited) override {
    if (!may_be_left()) return absl::OkStatus();
    const absl::MutexLock lock(&routes_.mu_);
    if (waited >= kLongWait) routes_.AskAll(kLongWait);
    if (shard_ >= kAnyone || routes_.shards_[shard_].term == term_) return absl::OkStatus();
    return Unavailable("another copy has become the primary");
  }

  void NoteFailure(const absl::Status& status) override { routes_.NoteFailure(status); }

 private:
  Routes& routes_;
  const size_t shard_;
  uint64_t term_ = 0;
};

Routes::Routes(ConnectOptions options, Credentials credentials)
    : options_(std::move(options)), credentials_(std::move(credentials)) {}

Routes::~Routes() {
  closing_ = true;
  // Each question's thread takes the lock before it ends. `questions` is declared first, so that it
  // joins those threads after the lock is released.
  std::vector<std::future<void>> questions;
  const absl::MutexLock lock(&mu_);
  questions.reserve(servers_.size());
  for (auto& [address, server] : servers_) questions.push_back(std::move(server.question));
}

absl::Status Routes::Discover(const std::string& addresses, absl::Time deadline) {
  const absl::MutexLock lock(&mu_);
  std::vector<Server*> given;
  for (const absl::string_view address : absl::StrSplit(addresses, ',')) {
    Server& server = Know(std::string(absl::StripAsciiWhitespace(address)));
    RETURN_IF_ERROR(server.channel.status());
    server.given = true;
    given.push_back(&server);
  }
  do {
    for (Server* server : given) Ask(*server, deadline);
  } while (!mu_.AwaitWithDeadline(absl::Condition(this, &Routes::Discovered),
                                  std::min(deadline, absl::Now() + kGapAfterFailure)) &&
           absl::Now() < deadline);

  absl::Status usable = Usable();
  if (absl::IsUnavailable(usable)) {
    return Unavailable("no Stepwell server at ", addresses,
                       "; start stepwell-server, or check the address",
                       credentials_.tls() ? " and the certificates" : " and whether it needs TLS",
                       (*given.front()->channel)->ProxyAdvice());
  }
  if (usable.ok() && has_arbiter_) AskAll(absl::ZeroDuration());
  return usable;
}

absl::Status Routes::Usable() const {
  for (const Shard& shard : shards_) RETURN_IF_ERROR(shard.server->channel.status());
  if (entry_ != nullptr) return absl::OkStatus();
  for (const auto& [address, server] : servers_) RETURN_IF_ERROR(server.refusal);
  return Unavailable("no server has answered");
}

bool Routes::Discovered() const {
  return Usable().ok() || std::ranges::all_of(servers_, [](const auto& known) {
           const Server& server = known.second;
           return !server.given || !server.refusal.ok() ||
                  server.answered_at != absl::InfinitePast();
         });
}

Routes::Route Routes::Find(size_t shard) const {
  const absl::MutexLock lock(&mu_);
  const Server* chosen = shard < kAnyone ? shards_[shard].server : entry_;
  if (shard == kAnyone) {
    // Of those that still answer, the lead's standbys know the most, and then followers' primaries.
    const auto merit = [](const Server& server) {
      const int rank = server.shard == 0 ? 2 : static_cast<int>(server.primary_in_term > 0);
      return server.answered_at + rank * 2 * kLongWait;
    };
    for (const auto& [address, server] : servers_) {
      if (merit(server) > merit(*chosen)) chosen = &server;
    }
  }
  return {.address = chosen->address,
          .channel = chosen->channel,
          .term = shard < kAnyone ? shards_[shard].term : 0};
}

std::unique_ptr<Destination> Routes::To(size_t shard) {
  return std::make_unique<ToShard>(*this, shard);
}

void Routes::NoteFailure(const absl::Status& status) {
  if (!absl::IsUnavailable(status)) return;
  const absl::MutexLock lock(&mu_);
  const v1::ErrorDetail::Reason reason = DetailOf(status).reason();
  if (reason == v1::ErrorDetail::REASON_WRONG_SERVER) {
    for (const Shard& shard : shards_) {
      if (shard.server->channel.ok()) (*shard.server->channel)->LookUpAgain();
    }
  }
  const bool is_standby = reason == v1::ErrorDetail::REASON_NOT_PRIMARY;
  if (has_arbiter_ || is_standby) AskAll(kGapAfterFailure);
}

void Routes::NoteRecovery() {
  if (has_arbiter_) return;
  const absl::MutexLock lock(&mu_);
  Ask(*entry_, absl::Now() + kAnswerTime);
}

Routes::Server& Routes::Know(const std::string& address) {
  const auto [place, is_new] = servers_.try_emplace(address);
  Server& server = place->second;
  server.named_at = absl::Now();
  if (!is_new) return server;
  server.address = address;
  server.channel = [&]() -> absl::StatusOr<std::shared_ptr<Channel>> {
    RETURN_IF_ERROR(CheckIsHostAndPort(address));
    RETURN_IF_ERROR(CheckTokenIsSafe(address, credentials_, options_));
    return std::make_shared<Channel>(address, credentials_);
  }();
  return server;
}

void Routes::AskAll(absl::Duration gap) {
  const absl::Time now = absl::Now();
  if (absl::AbsDuration(now - asked_at_) < gap) return;  // The clock may have been set back.
  asked_at_ = now;
  ForgetDeparted();
  for (auto& [address, server] : servers_) Ask(server, now + kAnswerTime);
}

void Routes::ForgetDeparted() {
  const absl::Time long_ago = answered_at_ - kForgetAfter;
  for (const Shard& shard : shards_) shard.advertised->named_at = answered_at_;
  std::erase_if(servers_, [long_ago](const auto& known) {
    const Server& server = known.second;
    return !server.given && !server.is_being_asked && server.named_at < long_ago;
  });
}

void Routes::Ask(Server& server, absl::Time deadline) {
  if (!server.channel.ok() || std::exchange(server.is_being_asked, true)) return;
  const auto ask = [this, &server, channel = *server.channel, deadline] {
    v1::GetClusterResponse answer;
    absl::Status status = Conclude(
        *StartGrpcCall(std::make_unique<ToServer>(channel, closing_), "GetCluster", std::nullopt),
        v1::GetClusterRequest(), answer, deadline);
    // The connection may be to a machine that has vanished, whose name now stands for another.
    if (status == Timeout() && channel->get()->GetState(false) == GRPC_CHANNEL_READY) {
      channel->LookUpAgain();
    }

    const absl::MutexLock lock(&mu_);
    if (status.ok()) status = Learn(server, answer);
    const bool transient = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
    server.refusal = transient ? absl::OkStatus() : ExplainUnimplemented(status, server.address);
    server.is_being_asked = false;
  };
  server.question = std::async(std::launch::async, ask);
}

absl::Status Routes::Learn(Server& from, const v1::GetClusterResponse& answer) {
  if (answer.edition() < kEdition) {
    return InvalidArgument("the server at ", from.address,
                           " is older than this client; upgrade it");
  }
  if (entry_ == nullptr) {
    entry_ = &from;
    is_cluster_ = !answer.addresses().empty();
    for (const std::string& address : answer.addresses()) {
      Server& first = Know(address);
      shards_.push_back({.advertised = &first, .server = &first});
    }
    if (!is_cluster_) shards_.push_back({.advertised = &from, .server = &from});
    shard_count_ = shards_.size();
  }
  from.named_at = from.answered_at = answered_at_ = absl::Now();
  from.shard = answer.shard();
  from.primary_in_term = 0;
  if (std::cmp_not_equal(answer.copies_size(), shards_.size())) return absl::OkStatus();

  has_arbiter_ = true;
  if (answer.is_primary() && from.shard < shards_.size()) {
    from.primary_in_term = answer.copies(from.shard).term();
  }
  for (size_t index = 0; index < shards_.size(); ++index) {
    LearnCopies(from, index, answer.copies(index));
  }
  return absl::OkStatus();
}

void Routes::LearnCopies(Server& from, size_t index, const v1::GetClusterResponse::Copies& copies) {
  for (const std::string& standby : copies.standbys()) Know(standby);
  if (copies.term() == 0) return;
  Server& primary = Know(copies.primary());
  Shard& shard = shards_[index];
  // The primary is believed even if its term is lower, as it is after a restore with a new record.
  const bool is_news =
      copies.term() > shard.term || (&from == shard.server && copies.term() != shard.term);
  if (is_news) {
    // The channel may be backing off, or lead to the machine that had this name before.
    if (shard.term > 0 && &primary != &from && primary.channel.ok()) {
      (*primary.channel)->LookUpAgain();
    }
    shard.term = copies.term();
    shard.advertised = &primary;
  }

  shard.server = shard.advertised;
  for (auto& [address, server] : servers_) {
    if (server.given && server.shard == index && server.primary_in_term == shard.term) {
      shard.server = &server;
    }
  }
}

}  // namespace client
}  // namespace stepwell
