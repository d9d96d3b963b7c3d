#include "server/arbiter/etcd_client.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/grpc_status.h"
#include "server/arbiter/secret_file.h"
#include "stepwell/etcd/v3/etcd.pb.h"

namespace stepwell::server {
namespace {

absl::StatusOr<etcd::v3::AuthenticateRequest> ReadLogin(const std::filesystem::path& file) {
  const absl::StatusOr<std::string> line = ReadSecretLine(file);
  RETURN_IF_ERROR(Annotate(line.status(), "cannot read the file of --arbiter-credentials"));
  const size_t colon = line->find(':');
  if (colon == 0 || colon == std::string::npos) {
    return InvalidArgument("the file of --arbiter-credentials must have a line USER:PASSWORD");
  }
  etcd::v3::AuthenticateRequest login;
  login.set_user(line->substr(0, colon));
  login.set_password(line->substr(colon + 1));
  return login;
}

// Makes one call, and returns gRPC's status unchanged.
absl::Status Invoke(const Channel& member, const char* method, const std::string& token,
                    const EtcdClient::Message& request, EtcdClient::Message& response,
                    absl::Time deadline) {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(deadline));
  // A member that is cut off from the others then fails at once, and leaves time for the next.
  context.AddMetadata("hasleader", "true");
  if (!token.empty()) context.AddMetadata("token", token);

  const grpc::Slice sent(request.SerializeAsString());
  grpc::ByteBuffer received;
  grpc::CompletionQueue queue;
  grpc::Status status;
  const auto call = grpc::GenericStub(member.get())
                        .PrepareUnaryCall(&context, method, grpc::ByteBuffer(&sent, 1), &queue);
  call->StartCall();
  call->Finish(&received, &status, &status);
  queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
  }
  RETURN_IF_ERROR(FromGrpc(status, context));
  grpc::Slice bytes;
  if (!received.DumpToSingleSlice(&bytes).ok() ||
      !response.ParseFromArray(bytes.begin(), static_cast<int>(bytes.size()))) {
    return absl::InternalError("its answer cannot be parsed");
  }
  return absl::OkStatus();
}

// Whether etcd rejected the request or its sender. Only these errors prove that nothing changed:
// etcd can, for example, apply a write and then report that it is out of space.
bool IsRefusal(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsUnauthenticated(status) ||
         absl::IsPermissionDenied(status) || absl::IsUnimplemented(status);
}

std::string DescribeFailure(const Channel& member, const absl::Status& status) {
  const std::string address = member.address();
  if (absl::IsDeadlineExceeded(status)) return absl::StrCat(address, " does not answer");
  if (absl::IsUnimplemented(status)) return absl::StrCat(address, " is not etcd v3");
  const std::string reason = Quoted(std::string(status.message()));
  if (IsRefusal(status)) return absl::StrCat(address, " refused: ", reason);
  if (member.get()->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_READY) {
    return absl::StrCat(address, " failed: ", reason);
  }
  return absl::StrCat(address,
                      " is down, or --arbiter-ca and --arbiter-cert do not fit it: ", reason,
                      member.ProxyAdvice());
}

}  // namespace

absl::StatusOr<std::unique_ptr<EtcdClient>> EtcdClient::New(const std::vector<HostPort>& members,
                                                            const ArbiterOptions& options) {
  const Credentials tls{.ca = options.ca, .cert = options.cert, .key = options.key, .token = {}};
  RETURN_IF_ERROR(tls.Check());
  const bool logs_in = !options.credentials.empty();
  if (logs_in) RETURN_IF_ERROR(ReadLogin(options.credentials).status());
  std::unique_ptr<EtcdClient> client(new EtcdClient(options));
  for (const HostPort& member : members) {
    if (logs_in && !tls.tls() && !member.IsLoopback() && !options.insecure) {
      return InvalidArgument("the password would go in clear to ", member.ToString(),
                             "; give --arbiter-ca for TLS, or --insecure");
    }
    client->members_.emplace_back(member.ToString(), tls);
  }
  return client;
}

EtcdClient::EtcdClient(const ArbiterOptions& options)
    : login_file_(options.credentials), patience_(options.patience) {}

EtcdClient::Outcome EtcdClient::Call(const char* method, const Message& request,
                                     Message& response) {
  const absl::Time deadline = absl::Now() + patience_;
  const size_t first = preferred_;
  std::vector<std::string> failures;
  for (size_t turn = 0; turn < members_.size(); ++turn) {
    const size_t index = (first + turn) % members_.size();
    Channel& member = members_[index];
    const absl::Status status = CallMember(member, method, request, response, deadline);
    if (status.ok()) return {absl::OkStatus(), turn > 0};

    failures.push_back(DescribeFailure(member, status));
    member.LookUpAgain();
    preferred_ = (index + 1) % members_.size();
    if (IsRefusal(status) && turn == 0) return {absl::Status(status.code(), failures.back())};
    if (IsRefusal(status) || absl::Now() >= deadline) break;
  }
  return {Unavailable(absl::StrJoin(failures, "; ")), failures.size() > 1};
}

absl::Status EtcdClient::CallMember(const Channel& member, const char* method,
                                    const Message& request, Message& response,
                                    absl::Time deadline) {
  if (login_file_.empty()) return Invoke(member, method, "", request, response, deadline);
  if (const std::optional<std::string> kept = token()) {
    absl::Status status = Invoke(member, method, *kept, request, response, deadline);
    if (status.ok()) return status;
    // Drop the token after any failure. A cluster that was restored from a backup does not refuse a
    // token that is newer than its state, but never answers.
    set_token(std::nullopt);
    if (!IsRefusal(status)) return status;
  }
  ASSIGN_OR_RETURN(const std::string fresh, LogIn(member, deadline));
  set_token(fresh);
  return Invoke(member, method, fresh, request, response, deadline);
}

absl::StatusOr<std::string> EtcdClient::LogIn(const Channel& member, absl::Time deadline) const {
  ASSIGN_OR_RETURN(const etcd::v3::AuthenticateRequest login, ReadLogin(login_file_));
  etcd::v3::AuthenticateResponse answer;
  const absl::Status status =
      Invoke(member, "/etcdserverpb.Auth/Authenticate", "", login, answer, deadline);
  // Authentication is off. Going on without a token lets an operator hand out passwords before
  // turning it on.
  if (absl::IsFailedPrecondition(status)) return "";
  RETURN_IF_ERROR(status);
  // gRPC would abort on such metadata.
  if (!std::ranges::all_of(answer.token(), absl::ascii_isgraph)) {
    return InvalidArgument("its token is not ASCII");
  }
  return answer.token();
}

std::optional<std::string> EtcdClient::token() const {
  const absl::MutexLock lock(&mu_);
  return token_;
}

void EtcdClient::set_token(std::optional<std::string> token) {
  const absl::MutexLock lock(&mu_);
  token_ = std::move(token);
}

}  // namespace stepwell::server
