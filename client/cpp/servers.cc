// The calls that concern the servers as a whole: their status, switching over, and backups.

#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "client/cpp/connection.h"
#include "client/cpp/messages.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {
namespace {

// Waits for a primary of `shard` whose term is after `term`, and returns what it says of itself.
absl::StatusOr<v1::GetClusterResponse::Copies> AwaitPrimary(const Connection& connection,
                                                            size_t shard, uint64_t term,
                                                            Wait& wait) {
  v1::GetClusterResponse answer;
  RETURN_IF_ERROR(connection.Retry(wait, [&]() -> absl::Status {
    wait.reason = absl::StrCat(term > 0 ? "the next" : "a", " primary of shard ", shard);
    RETURN_IF_ERROR(connection.TryAsk("GetCluster", v1::GetClusterRequest(), answer, wait, shard));
    if (std::cmp_not_equal(answer.copies_size(), connection.shards())) {
      return InvalidArgument("the server at ", connection.address(),
                             " has no standbys to switch over to; copies need --arbiter");
    }
    if (answer.is_primary() && answer.shard() == shard && answer.copies(shard).term() > term) {
      return absl::OkStatus();
    }
    return connection.NotYet("no copy has taken over");
  }));
  return answer.copies(shard);
}

// A standby answers GetStatus too, but knows no models. Nor does a primary that has yet to serve.
absl::Status AskPrimaryForStatus(const Connection& connection, const v1::GetStatusRequest& request,
                                 v1::GetStatusResponse& status, Wait wait) {
  return connection.Retry(wait, [&]() -> absl::Status {
    RETURN_IF_ERROR(connection.TryAsk("GetStatus", request, status, wait));
    const auto& copies = status.replication().copies();
    const bool is_primary =
        copies.empty() || copies[0].role() == v1::ReplicationStatus::ROLE_PRIMARY;
    if (!is_primary) return connection.NotYet("it is not the primary");
    if (request.model().empty() || !status.models().empty()) return absl::OkStatus();
    return connection.NotYet(status.replication().problem().empty()
                                 ? "it is not serving yet"
                                 : status.replication().problem());
  });
}

}  // namespace

absl::StatusOr<ServerStatus> Client::Status(const std::string& model) const {
  RETURN_IF_ERROR(CheckName("model", model));
  v1::GetStatusRequest request;
  request.set_model(model);
  v1::GetStatusResponse status;
  const Wait wait = connection_->StartWait();
  absl::Status asked;
  if (!connection_->has_arbiter()) {
    asked = connection_->Ask("GetStatus", request, status, wait, Routes::kEntry);
  } else if (!model.empty()) {
    asked = AskPrimaryForStatus(*connection_, request, status, wait);
  } else {
    asked = AskPrimaryForStatus(*connection_, request, status, connection_->StartShortWait());
    if (absl::IsDeadlineExceeded(asked)) {
      asked = connection_->Ask("GetStatus", request, status, wait, Routes::kAnyone);
    }
  }
  RETURN_IF_ERROR(asked);
  return FromMessage(status);
}

absl::StatusOr<Handover> Client::Switchover(size_t shard) const {
  if (shard >= shards()) {
    return InvalidArgument("there is no shard ", shard, "; the last is ", shards() - 1);
  }
  Wait wait = connection_->StartWait();
  ASSIGN_OR_RETURN(const auto before, AwaitPrimary(*connection_, shard, 0, wait));
  v1::SwitchoverRequest request;
  request.set_term(before.term());
  v1::SwitchoverResponse response;
  RETURN_IF_ERROR(connection_->Ask("Switchover", request, response, wait, shard));
  ASSIGN_OR_RETURN(const auto after, AwaitPrimary(*connection_, shard, before.term(), wait));
  // Repeat the request in order to wait until the new primary serves. The old term has ended, so
  // the repeat changes nothing.
  RETURN_IF_ERROR(connection_->Ask("Switchover", request, response, wait, shard));
  return Handover{.from = before.primary(), .to = after.primary(), .term = after.term()};
}

absl::StatusOr<BackupInfo> Client::CreateBackup(const BackupOptions& options) const {
  Wait wait = connection_->StartWait();
  bool has_failed = false;
  v1::Backup made;
  RETURN_IF_ERROR(connection_->Retry(wait, [&]() -> absl::Status {
    const std::unique_ptr<Call> call = connection_->Start("CreateBackup");
    RETURN_IF_ERROR(call->WriteLast(v1::CreateBackupRequest(), wait.deadline));
    wait.reason = "the backup";
    absl::Status status =
        call->Read(made, options.limit_upload ? wait.deadline : absl::InfiniteFuture());
    if (status.ok()) {
      call->AwaitEnd(connection_->StartShortWait().deadline);
    } else if (!options.limit_upload && !std::exchange(has_failed, true)) {
      wait.deadline = connection_->StartWait().deadline;
    }
    return status;
  }));
  return FromMessage(made);
}

absl::StatusOr<std::vector<BackupInfo>> Client::ListBackups() const {
  v1::ListBackupsResponse listed;
  RETURN_IF_ERROR(
      connection_->Ask("ListBackups", v1::ListBackupsRequest(), listed, connection_->StartWait()));
  std::vector<BackupInfo> backups;
  backups.reserve(listed.backups().size());
  for (const v1::Backup& one : listed.backups()) backups.push_back(FromMessage(one));
  return backups;
}

}  // namespace client
}  // namespace stepwell
