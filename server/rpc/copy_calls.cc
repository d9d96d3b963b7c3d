// The calls that are about a server's copies: its standbys and its backups.

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/rpc/calls.h"

namespace stepwell::server {
namespace {

absl::Status ServeShipments(Copy& copy, FrameStream& stream) {
  while (true) {
    bool ended = false;
    const auto next = [&](peer::Parcel& parcel) -> absl::StatusOr<bool> {
      if (ended) return false;
      ASSIGN_OR_RETURN(const bool more, stream.Read(parcel));
      if (!more) return absl::CancelledError("the primary has hung up");
      ended = parcel.last();
      return true;
    };
    ASSIGN_OR_RETURN(const peer::Answer answer, copy.Receive(next));
    RETURN_IF_ERROR(stream.Write(answer));
  }
}

void AddShipCall(Service& service, Copy& copy) {
  service.AddStream({"/stepwell.peer.Standby/", "Ship", Access::kPeer},
                    [&](FrameStream& stream) { return ServeShipments(copy, stream); });
}

template <typename Request, typename Response>
void AddBackupCall(Service& service, const char* method, Backups* backups,
                   absl::StatusOr<Response> (Backups::*act)()) {
  service.AddUnary<Request>(
      {kClientCalls, method, Access::kAdmin},
      [=](const Request& /*request*/, Caller& caller) -> absl::StatusOr<Response> {
        RETURN_IF_ERROR(caller.Claim(""));  // A backup holds every model.
        if (backups == nullptr) return InvalidArgument("the server has no --backup-to");
        return (backups->*act)();
      });
}

}  // namespace

void AddStandbyCalls(Service& service, Copy& copy) {
  AddShipCall(service, copy);
  Context& context = *copy.context();
  AddStatusCalls(service, context.options, /*link=*/nullptr,
                 [&](const std::string& /*model*/) { return context.Status(); });
  const auto refuse = [&](FrameStream& /*stream*/) { return copy.NotPrimary(); };
  const auto& calls = *v1::OpenRequest::descriptor()->file()->FindServiceByName("ParameterServer");
  for (int index = 0; index < calls.method_count(); ++index) {
    const std::string name(calls.method(index)->name());
    if (!service.Has(name)) service.AddStream({kClientCalls, name.c_str(), Access::kRead}, refuse);
  }
  for (const char* name : {"Greet", "Handle"}) {
    service.AddStream({kPeerCalls, name, Access::kPeer}, refuse);
  }
}

void AddPrimaryCalls(Service& service, Copy* copy) {
  // A deposed primary learns from this call that it has been replaced.
  if (copy != nullptr) AddShipCall(service, *copy);
  service.AddUnary<v1::SwitchoverRequest>(
      {kClientCalls, "Switchover", Access::kAdmin},
      [copy](const auto& request, Caller& caller) -> absl::StatusOr<v1::SwitchoverResponse> {
        RETURN_IF_ERROR(caller.Claim(""));
        if (copy == nullptr) return InvalidArgument("the server has no --arbiter, and no standby");
        RETURN_IF_ERROR(copy->Switchover(request.term()));
        return v1::SwitchoverResponse();
      });
}

void AddBackupCalls(Service& service, Backups* backups) {
  AddBackupCall<v1::CreateBackupRequest>(service, "CreateBackup", backups, &Backups::Create);
  AddBackupCall<v1::ListBackupsRequest>(service, "ListBackups", backups, &Backups::List);
}

}  // namespace stepwell::server
