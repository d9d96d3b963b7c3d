#include "server/rpc/rpc_server.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_credentials_options.h>

#include <chrono>
#include <future>

#include "base/errors.h"
#include "proto/frame_codec.h"
#include "server/rpc/calls.h"

namespace stepwell::server {
namespace {

// How long a client may take to answer a ping, or to acknowledge data.
constexpr int kPatienceMs = 60'000;

void Configure(grpc::ServerBuilder& builder, const Traffic& traffic) {
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // Clients ping through long pauses, which the defaults punish by closing the connection.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Frees the thread and the half-sent push of a machine that has vanished. A worker that was
  // merely too busy to answer reconnects, and has lost nothing.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPatienceMs);
  if (!traffic.tight()) return;
  // A stream's window stays at 64 KiB, and opens only for a frame that is being read.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 256 << 10);
  builder.AddChannelArgument(GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, 32 << 10);
}

// New connections get whatever the files hold, within a second of a change.
std::shared_ptr<grpc::ServerCredentials> ServerCredentials(const SecurityOptions& files) {
  namespace tls = grpc::experimental;
  if (!files.tls()) return grpc::InsecureServerCredentials();
  tls::TlsServerCredentialsOptions options(std::make_shared<tls::FileWatcherCertificateProvider>(
      files.key, files.cert, files.client_ca, /*refresh_interval_sec=*/1));
  options.watch_identity_key_cert_pairs();
  if (!files.client_ca.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(options);
}

}  // namespace

RpcServer::RpcServer(Context& context, const Security& security)
    : security_(security.options()),
      service_(context, security.tokens(), security.peer_certificates()) {
  AddMemoryLogCalls(service_, context.options);
}

RpcServer::~RpcServer() {
  if (!server_) return;
  gate_.Close();
  server_->GetHealthCheckService()->Shutdown();
  service_.Drain();
  // If no thread can be started, this runs here, so that the last snapshot is still taken.
  std::future<void> stopped = std::async(std::launch::async | std::launch::deferred, [this] {
    server_->Shutdown(std::chrono::system_clock::now() + drain_time_);
    server_->Wait();
  });
  // Past its deadline, gRPC still waits for a write to a frozen client, until the keepalive.
  if (stopped.wait_for(2 * drain_time_) == std::future_status::timeout) gate_.HangUp();
  stopped.wait();
}

absl::Status RpcServer::Listen(const HostPort& address) {
  // There is no matching grpc_shutdown, on purpose. After a write that filled a socket, gRPC's own
  // shutdown waits up to ten seconds for a poller, which would hold up the last snapshot for as
  // long as `docker stop` allows.
  grpc_init();
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Configure(builder, service_.traffic());
  acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      ServerCredentials(security_));
  builder.RegisterService(&service_);
  server_ = builder.BuildAndStart();
  if (!server_) return Unavailable("gRPC did not start");
  server_->GetHealthCheckService()->SetServingStatus("stepwell.v1.ParameterServer", true);

  return gate_.Open(address, absl::Milliseconds(kPatienceMs), [this](int descriptor, int listener) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.fd = descriptor;
    connection.listener_fd = listener;  // Current gRPC ignores a connection without one.
    acceptor_->HandleNewConnection(&connection);
  });
}

}  // namespace stepwell::server
