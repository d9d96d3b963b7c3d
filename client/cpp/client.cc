// Connecting, and the calls that manage models. The other calls are in other files.

#include "stepwell/client.h"

#include <algorithm>
#include <utility>

#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/connection.h"
#include "client/cpp/messages.h"
#include "client/cpp/publish.h"
#include "client/cpp/seat.h"

namespace stepwell {
inline namespace client {
namespace {

template <typename Request>
absl::StatusOr<Request> About(const std::string& model) {
  RETURN_IF_ERROR(CheckName("model", model));
  Request request;
  request.set_model(model);
  return request;
}

template <typename Request>
absl::StatusOr<Request> About(const std::string& model, const std::string& checkpoint) {
  RETURN_IF_ERROR(CheckName("checkpoint", checkpoint));
  ASSIGN_OR_RETURN(Request request, About<Request>(model));
  request.set_name(checkpoint);
  return request;
}

template <typename Response>
absl::StatusOr<Response> Ask(const Connection& connection, const std::string& method,
                             const Call::Message& request) {
  Response response;
  RETURN_IF_ERROR(connection.Ask(method, request, response, connection.StartWait()));
  return response;
}

// NotFound on a retry counts as success, since the attempt whose answer was lost may be the cause.
template <typename Response>
absl::Status Remove(const Connection& connection, const std::string& method,
                    const Call::Message& request) {
  Wait wait = connection.StartWait();
  int attempts = 0;
  const absl::Status status = connection.Retry(wait, [&] {
    ++attempts;
    Response response;
    return connection.TryAsk(method, request, response, wait);
  });
  return attempts > 1 && absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace

absl::StatusOr<Client> Client::Connect(const std::string& address, const ConnectOptions& options) {
  const std::string chosen =
      address.empty() ? EnvironmentOr("STEPWELL_ADDRESS", "127.0.0.1:7450") : address;
  ASSIGN_OR_RETURN(auto connection, Connection::Open(chosen, options));
  return Client(std::move(connection));
}

Client::Client(std::shared_ptr<const Connection> connection)
    : connection_(std::move(connection)), published_(std::make_shared<PublishedCopies>()) {}

const std::string& Client::address() const { return connection_->address(); }

size_t Client::shards() const { return connection_->shards(); }

absl::StatusOr<CheckpointInfo> Client::Checkpoint(const std::string& model,
                                                  const std::string& name) const {
  ASSIGN_OR_RETURN(auto request, About<v1::CreateCheckpointRequest>(model, name));
  request.set_request_id(RandomId());
  ASSIGN_OR_RETURN(const auto made, Ask<v1::Checkpoint>(*connection_, "CreateCheckpoint", request));
  return FromMessage(made);
}

absl::StatusOr<std::vector<CheckpointInfo>> Client::Checkpoints(const std::string& model) const {
  ASSIGN_OR_RETURN(const auto request, About<v1::ListCheckpointsRequest>(model));
  ASSIGN_OR_RETURN(const auto listed,
                   Ask<v1::ListCheckpointsResponse>(*connection_, "ListCheckpoints", request));
  std::vector<CheckpointInfo> checkpoints;
  checkpoints.reserve(listed.checkpoints().size());
  for (const v1::Checkpoint& one : listed.checkpoints()) checkpoints.push_back(FromMessage(one));
  return checkpoints;
}

absl::StatusOr<Restored> Client::Restore(const std::string& model, const std::string& name) const {
  ASSIGN_OR_RETURN(auto request, About<v1::RestoreRequest>(model, name));
  request.set_request_id(RandomId());
  ASSIGN_OR_RETURN(const auto now, Ask<v1::RestoreResponse>(*connection_, "Restore", request));
  return Restored{
      .generation = now.generation(), .global_step = now.step(), .saved_as = now.saved_as()};
}

absl::StatusOr<std::vector<std::string>> Client::Purge(const std::string& model,
                                                       const PurgeOptions& options) const {
  ASSIGN_OR_RETURN(auto request, About<v1::PurgeRequest>(model));
  request.set_delete_checkpoints(options.delete_checkpoints);
  ASSIGN_OR_RETURN(const auto purged, Ask<v1::PurgeResponse>(*connection_, "Purge", request));
  return std::vector(purged.checkpoints().begin(), purged.checkpoints().end());
}

// Both deletions first find out which checkpoint or model has the name now, so that a retry cannot
// delete a later one with the same name.

absl::Status Client::DeleteCheckpoint(const std::string& model, const std::string& name) const {
  ASSIGN_OR_RETURN(auto request, About<v1::DeleteCheckpointRequest>(model, name));
  ASSIGN_OR_RETURN(const auto listed, Checkpoints(model));
  const auto found = std::ranges::find(listed, name, &CheckpointInfo::name);
  if (found == listed.end()) {
    return NotFound("model ", Quoted(model), ": there is no checkpoint ", Quoted(name));
  }
  request.set_created_unix_micros(absl::ToUnixMicros(found->created));
  return Remove<v1::DeleteCheckpointResponse>(*connection_, "DeleteCheckpoint", request);
}

absl::Status Client::Delete(const std::string& model, const DeleteOptions& options) const {
  ASSIGN_OR_RETURN(auto request, About<v1::DeleteRequest>(model));
  ASSIGN_OR_RETURN(const auto question, About<v1::GetStatusRequest>(model));
  ASSIGN_OR_RETURN(const auto status,
                   Ask<v1::GetStatusResponse>(*connection_, "GetStatus", question));
  if (!model.empty() && !status.models().empty()) {
    request.set_generation(status.models(0).generation());
  }
  request.set_process(ProcessId());
  request.set_force(options.force);
  RETURN_IF_ERROR(Remove<v1::DeleteResponse>(*connection_, "Delete", request));
  published_->Forget(model);
  return absl::OkStatus();
}

}  // namespace client
}  // namespace stepwell
