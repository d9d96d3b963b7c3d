#include "proto/channel.h"

#include <arpa/inet.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>
#include <netinet/in.h>

#include <cstdlib>
#include <initializer_list>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/text_file.h"
#include "proto/frame_codec.h"

namespace stepwell {
namespace {

std::string HostOf(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

struct Variable {
  const char* name;
  absl::string_view value;
};

// The first of them that is set, even to nothing, as gRPC chooses. Otherwise the last.
Variable FirstSet(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) return {name, value};
  }
  return {*std::rbegin(names), ""};
}

// A file that has become unreadable leaves a channel that fails to connect.
std::shared_ptr<grpc::ChannelCredentials> ForChannel(const Credentials& credentials) {
  if (!credentials.tls()) return grpc::InsecureChannelCredentials();
  const auto read = [](const std::filesystem::path& path) {
    return path.empty() || path == kSystemRoots ? "" : ReadTextFile(path).value_or("unreadable");
  };
  return grpc::SslCredentials(
      {read(credentials.ca), read(credentials.key), read(credentials.cert)});
}

std::shared_ptr<grpc::Channel> NewChannel(const std::string& address,
                                          const Credentials& credentials) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetMaxSendMessageSize(kMaxMessageBytes);
  // Workers in one process should not share a socket, nor each other's back-off.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC's own retries would hold on to every frame of a push.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  if (IsLoopback(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);

  // Find a restarted server at once, even if its name now stands for another machine.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);

  // Notice a machine that vanishes without closing its sockets.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  // Later releases of gRPC bound a ping by this one instead, and older ones ignore it.
  arguments.SetInt("grpc.http2.ping_timeout_ms", 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return grpc::CreateCustomChannel(address, ForChannel(credentials), arguments);
}

}  // namespace

bool IsLoopback(const std::string& address) {
  const std::string host = HostOf(address);
  if (in_addr v4{}; inet_pton(AF_INET, host.c_str(), &v4) == 1) {
    return ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET || v4.s_addr == INADDR_ANY;
  }
  if (in6_addr v6{}; inet_pton(AF_INET6, host.c_str(), &v6) == 1) {
    return IN6_IS_ADDR_LOOPBACK(&v6) || IN6_IS_ADDR_UNSPECIFIED(&v6);
  }
  return absl::EqualsIgnoreCase(host, "localhost");
}

Channel::Channel(std::string address, Credentials credentials)
    : credentials_(std::move(credentials)),
      address_(std::move(address)),
      channel_(NewChannel(address_, credentials_)),
      made_at_(absl::Now()) {}

std::string Channel::address() const {
  const absl::MutexLock lock(&mu_);
  return address_;
}

std::shared_ptr<grpc::Channel> Channel::get() const {
  const absl::MutexLock lock(&mu_);
  return channel_;
}

std::string Channel::ProxyAdvice() const {
  const Variable proxy = FirstSet({"grpc_proxy", "https_proxy", "http_proxy"});
  if (!absl::StartsWith(proxy.value, "http://") || IsLoopback(address())) return "";
  if (get()->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_READY) return "";
  const std::string host = HostOf(address());
  const Variable exempt = FirstSet({"no_grpc_proxy", "no_proxy"});
  for (const absl::string_view suffix : absl::StrSplit(exempt.value, ',', absl::SkipWhitespace())) {
    if (absl::EndsWithIgnoreCase(host, absl::StripAsciiWhitespace(suffix))) return "";
  }
  // Not the proxy's address, which may hold a password.
  return absl::StrCat("; the connection goes through the proxy in ", proxy.name,
                      ", so to go direct add ", host, " to ", exempt.name);
}

void Channel::Sign(grpc::ClientContext& call) const {
  const std::string token = credentials_.token ? credentials_.token() : "";
  if (!token.empty()) call.AddMetadata("authorization", "Bearer " + token);
}

void Channel::LookUpAgain() {
  const absl::MutexLock lock(&mu_);
  if (absl::Now() < made_at_ + absl::Seconds(1)) return;
  channel_ = NewChannel(address_, credentials_);
  made_at_ = absl::Now();
}

void Channel::MoveTo(const std::string& address) {
  const absl::MutexLock lock(&mu_);
  if (address == address_) return;
  address_ = address;
  channel_ = NewChannel(address_, credentials_);
  made_at_ = absl::Now();
}

}  // namespace stepwell
