#include "server/standby/standby_folder.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"

namespace stepwell::server {
namespace {

// Whether a file is missing or damaged. The primary then sends it again.
bool IsLacking(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsDataLoss(status);
}

template <typename Message>
bool IsStored(const absl::StatusOr<Message>& stored, const Message& wanted) {
  return stored.ok() && stored->SerializeAsString() == wanted.SerializeAsString();
}

}  // namespace

StandbyFolder::StandbyFolder(Context& context, uint64_t model, Comparisons& comparisons,
                             std::function<bool()> make_room)
    : context_(context),
      folder_(context.volume.Folder(model)),
      replayer_(context, folder_, comparisons, std::move(make_room)) {}

std::shared_ptr<storage::Log> StandbyFolder::log(uint64_t timeline) const {
  const absl::MutexLock lock(&mu_);
  const auto found = logs_.find(timeline);
  return found == logs_.end() ? nullptr : found->second;
}

void StandbyFolder::Keep(uint64_t timeline, const std::shared_ptr<storage::Log>& log) {
  folder_->ShareLog(timeline, log);
  const absl::MutexLock lock(&mu_);
  logs_[timeline] = log;
}

void StandbyFolder::CloseLogsBefore(uint64_t timeline) {
  absl::ReleasableMutexLock lock(&mu_);
  const auto end = logs_.lower_bound(timeline);
  const std::map closing(logs_.begin(), end);
  logs_.erase(logs_.begin(), end);
  lock.Release();
  for (const auto& [each, log] : closing) log->Close();
}

absl::Status StandbyFolder::ListRecords(peer::Answer& answer) {
  // An earlier process may have died before it synced these files, and the primary is about to rely
  // on them.
  RETURN_IF_ERROR(folder_->Settle());
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, records().List(""));
  for (const std::string& key : keys) {
    absl::StatusOr<stored::RecordFiles> files = records().ListFiles(key);
    if (IsLacking(files.status())) continue;
    ASSIGN_OR_RETURN(*answer.add_records(), std::move(files));
  }
  return absl::OkStatus();
}

absl::Status StandbyFolder::DescribeLog(uint64_t timeline, peer::Answer& answer) {
  const auto describe = [&] {
    std::shared_ptr<storage::Log> own = log(timeline);
    if (!own) {
      ASSIGN_OR_RETURN(own, folder_->OpenWholeLog(timeline));
      Keep(timeline, own);
    }
    peer::Answer::Log described;
    described.set_after(own->truncated());
    described.set_last(own->last_position());
    if (described.last() > described.after()) {
      ASSIGN_OR_RETURN(const uint64_t term, own->TermAt(described.last()));
      described.set_last_term(term);
    }
    *answer.mutable_log() = described;
    return absl::OkStatus();
  };
  const absl::Status status = describe();
  return IsLacking(status) ? absl::OkStatus() : status;
}

absl::Status StandbyFolder::BeginLog(uint64_t timeline, uint64_t after) {
  if (const std::shared_ptr<storage::Log> old = log(timeline)) {
    replayer_.Reset();
    old->Close();
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<storage::Log> begun, folder_->CreateLog(timeline, after));
  Keep(timeline, begun);
  return absl::OkStatus();
}

absl::Status StandbyFolder::Match(const peer::Folder& listing) {
  if (listing.unlisted()) {
    replayer_.Reset();
    return folder_->Unlist();
  }
  RETURN_IF_ERROR(MatchNames(listing));
  if (listing.tidying() != peer::TIDYING_PURGE) {
    replayer_.OnFolder(listing.loaded());
    return FreeUnlisted(listing);
  }
  replayer_.Reset();  // The replica's working files may hold the rows that are being purged.
  RETURN_IF_ERROR(FreeUnlisted(listing));
  replayer_.OnFolder(listing.loaded());
  return absl::OkStatus();
}

// Adds names before it removes any, as the primary does, so that a crash leaves every needed record
// named by the entry or a checkpoint.
absl::Status StandbyFolder::MatchNames(const peer::Folder& listing) {
  std::set<uint64_t> listed;
  for (const stored::CheckpointEntry& checkpoint : listing.checkpoints()) {
    const uint64_t created = checkpoint.checkpoint().created_unix_micros();
    listed.insert(created);
    if (IsStored(folder_->ReadCheckpoint(created), checkpoint)) continue;
    RETURN_IF_ERROR(folder_->WriteCheckpoint(checkpoint));
  }
  if (listing.has_entry() && !IsStored(folder_->ReadEntry(), listing.entry())) {
    RETURN_IF_ERROR(folder_->WriteEntry(listing.entry()));
  }
  ASSIGN_OR_RETURN(const std::vector<uint64_t> checkpoints, folder_->ListCheckpoints());
  for (const uint64_t created : checkpoints) {
    if (!listed.contains(created)) RETURN_IF_ERROR(folder_->RemoveCheckpoint(created));
  }
  return absl::OkStatus();
}

absl::Status StandbyFolder::FreeUnlisted(const peer::Folder& listing) {
  const std::set<std::string> listed(listing.records().begin(), listing.records().end());
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, records().List(""));
  for (const std::string& key : keys) {
    if (!listed.contains(key)) RETURN_IF_ERROR(records().Remove(key));
  }
  const std::map<uint64_t, uint64_t> logs(listing.logs().begin(), listing.logs().end());
  if (logs.empty()) return absl::OkStatus();
  CloseLogsBefore(logs.begin()->first);
  RETURN_IF_ERROR(folder_->RemoveLogsBefore(logs.begin()->first));
  for (const auto& [timeline, through] : logs) {
    const std::shared_ptr<storage::Log> own = log(timeline);
    if (!own) continue;
    RETURN_IF_ERROR(own->Truncate(through));
    if (listing.tidying() == peer::TIDYING_PURGE) {
      RETURN_IF_ERROR(own->Purge());
    } else if (listing.tidying() == peer::TIDYING_TRIM || context_.disk.IsShort()) {
      own->DropSpareFiles();
    }
  }
  return absl::OkStatus();
}

absl::Status StandbyFolder::Remove() {
  replayer_.Reset();
  CloseLogs();
  if (absl::IsNotFound(folder_->HasUnlistedMark().status())) return absl::OkStatus();
  // Unlist first, or a crash could leave what looks like a damaged model.
  if (context_.options.shard == 0) RETURN_IF_ERROR(folder_->Unlist());
  return folder_->RemoveAll();
}

}  // namespace stepwell::server
