#include "server/standby/shipper.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell::server {
namespace {

using storage::Log;
using storage::ModelFolder;

constexpr size_t kParcelBytes = size_t{1} << 20;

// DataLoss must mean damage on the primary, so the standby's becomes Unavailable.
absl::Status HideDataLoss(const absl::Status& status) {
  return absl::IsDataLoss(status) ? Unavailable(status.message()) : status;
}

// Adds the catalog entry and the checkpoints to `listing`. Call it before listing the records, so
// that the list has every record that these name.
absl::Status ListNames(const ModelFolder& folder, peer::Folder& listing) {
  if (absl::StatusOr<stored::CatalogEntry> entry = folder.ReadEntry();
      !absl::IsNotFound(entry.status())) {
    ASSIGN_OR_RETURN(*listing.mutable_entry(), std::move(entry));
  }
  ASSIGN_OR_RETURN(const std::vector<uint64_t> checkpoints, folder.ListCheckpoints());
  for (const uint64_t created : checkpoints) {
    absl::StatusOr<stored::CheckpointEntry> checkpoint = folder.ReadCheckpoint(created);
    if (absl::IsNotFound(checkpoint.status())) continue;
    ASSIGN_OR_RETURN(*listing.add_checkpoints(), std::move(checkpoint));
  }
  return absl::OkStatus();
}

}  // namespace

// One shipment. It packs bytes into parcels of up to kParcelBytes, so a small frame is one message.
class Shipper::Outgoing {
 public:
  explicit Outgoing(Shipper& shipper) : shipper_(shipper), shipment_(shipper.link_->Begin()) {
    const absl::MutexLock lock(&shipper_.mu_);
    moved_at_ = shipper_.moved_at_.insert(shipper_.moved_at_.end(), absl::Now());
  }
  Outgoing(const Outgoing&) = delete;
  Outgoing& operator=(const Outgoing&) = delete;
  ~Outgoing() {
    const absl::MutexLock lock(&shipper_.mu_);
    shipper_.moved_at_.erase(moved_at_);
  }

  absl::Status Add(peer::Parcel parcel) {
    if (parcel_.term() != 0) RETURN_IF_ERROR(Flush());
    parcel_ = std::move(parcel);
    return absl::OkStatus();
  }

  absl::Status Write(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      if (parcel_.bytes().size() == kParcelBytes) RETURN_IF_ERROR(Flush());
      const size_t taken = std::min(bytes.size(), kParcelBytes - parcel_.bytes().size());
      parcel_.mutable_bytes()->append(reinterpret_cast<const char*>(bytes.data()), taken);
      bytes = bytes.subspan(taken);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<peer::Answer> Finish() {
    absl::StatusOr<peer::Answer> answer = shipment_->Finish(parcel_);
    RETURN_IF_ERROR(HideDataLoss(answer.status()));
    return answer;
  }

 private:
  absl::Status Flush() {
    RETURN_IF_ERROR(HideDataLoss(shipment_->Add(parcel_)));
    parcel_.clear_kind();
    parcel_.mutable_bytes()->clear();
    const absl::MutexLock lock(&shipper_.mu_);
    *moved_at_ = absl::Now();
    return absl::OkStatus();
  }

  Shipper& shipper_;
  const std::unique_ptr<StandbyLink::Shipment> shipment_;
  std::list<absl::Time>::iterator moved_at_;
  peer::Parcel parcel_;  // The parcel that is being filled.
};

Shipper::Shipper(storage::Volume& volume, std::unique_ptr<StandbyLink> link, uint64_t term,
                 uint64_t copy)
    : volume_(volume), link_(std::move(link)), term_(term), copy_(copy) {}

peer::Parcel Shipper::NewParcel(uint64_t model, uint64_t timeline) const {
  peer::Parcel parcel;
  parcel.set_term(term_);
  parcel.set_copy(copy_);
  parcel.set_model(model);
  parcel.set_timeline(timeline);
  return parcel;
}

absl::StatusOr<peer::Answer> Shipper::Send(const peer::Parcel& parcel) {
  Outgoing outgoing(*this);
  RETURN_IF_ERROR(outgoing.Add(parcel));
  return outgoing.Finish();
}

absl::StatusOr<v1::ReplicationStatus::Copy> Shipper::Ping(absl::Duration patience) {
  peer::Parcel parcel = NewParcel();
  parcel.mutable_ping();
  ASSIGN_OR_RETURN(const peer::Answer answer, link_->Ask(parcel, patience));
  return answer.figures();
}

absl::Duration Shipper::stalled_for() const {
  const absl::MutexLock lock(&mu_);
  return moved_at_.empty() ? absl::ZeroDuration() : absl::Now() - std::ranges::min(moved_at_);
}

std::shared_ptr<Shipper::Lanes> Shipper::LanesOf(uint64_t model) {
  const absl::MutexLock lock(&mu_);
  std::shared_ptr<Lanes>& lanes = lanes_[model];
  if (!lanes) lanes = std::make_shared<Lanes>();
  return lanes;
}

absl::Status Shipper::CopyLabel() {
  const Turnstile::Turn turn(label_);
  peer::Parcel parcel = NewParcel();
  *parcel.mutable_label() = volume_.label();
  return Send(parcel).status();
}

absl::Status Shipper::CopyAll() {
  RETURN_IF_ERROR(CopyLabel());
  peer::Parcel parcel = NewParcel();
  parcel.mutable_list_models();
  ASSIGN_OR_RETURN(const peer::Answer theirs, Send(parcel));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> ours, volume_.ListModels());
  std::set<uint64_t> models(ours.begin(), ours.end());
  models.insert(theirs.models().begin(), theirs.models().end());
  for (const uint64_t model : models) {
    const std::shared_ptr<ModelFolder> folder = volume_.Folder(model);
    const absl::Status copied = CopyFolder(*folder, peer::TIDYING_UNSPECIFIED);
    if (copied.ok()) continue;
    const absl::StatusOr<stored::CatalogEntry> entry = folder->ReadEntry();
    return Annotate(copied, "model ",
                    entry.ok() ? Quoted(entry->name()) : absl::StrCat("#", model));
  }
  return absl::OkStatus();
}

absl::Status Shipper::CopyFolder(ModelFolder& folder, peer::Tidying tidying) {
  const std::shared_ptr<Lanes> lanes = LanesOf(folder.id());
  const Turnstile::Turn turn(lanes->folder);
  peer::Parcel parcel = NewParcel(folder.id());
  const absl::StatusOr<bool> marked = folder.HasUnlistedMark();
  if (absl::IsNotFound(marked.status())) {
    parcel.mutable_remove();
    RETURN_IF_ERROR(Send(parcel).status());
    const absl::MutexLock lock(&mu_);
    lanes_.erase(folder.id());
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(marked.status());

  peer::Folder& listing = *parcel.mutable_folder();
  if (*marked && absl::IsNotFound(folder.ReadEntry().status())) {
    listing.set_unlisted(true);  // Nothing else matters until the model has an entry.
    return Send(parcel).status();
  }
  // The logs come first for two reasons. Following a log keeps its frames while the records are
  // sent. And its truncation is read before the entry, so the standby never frees a frame that the
  // entry's snapshot lacks.
  RETURN_IF_ERROR(CopyLogs(folder, listing));
  RETURN_IF_ERROR(ListNames(folder, listing));
  std::set<std::string> kept;
  RETURN_IF_ERROR(CopyRecords(folder, kept));
  peer::Folder later;  // The entry may name a later position than was sent, or a new log.
  RETURN_IF_ERROR(CopyLogs(folder, later));
  listing.set_tidying(tidying);
  listing.set_loaded(folder.SharesALog());
  // The standby removes every record that is not listed. It must keep those just copied, which the
  // entry above may name even if they are gone here by now, and any that CopyRecord has sent since.
  const Turnstile::Turn no_record(lanes->record);
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, folder.records().List(""));
  kept.insert(keys.begin(), keys.end());
  for (const std::string& key : kept) listing.add_records(key);
  return Send(parcel).status();
}

absl::Status Shipper::CopyRecord(ModelFolder& folder, const std::string& key) {
  const std::shared_ptr<Lanes> lanes = LanesOf(folder.id());
  const Turnstile::Turn turn(lanes->record);
  const auto held = folder.records().Hold(key);
  if (absl::IsNotFound(held.status())) return absl::OkStatus();
  RETURN_IF_ERROR(held.status());
  return SendRecord(folder.id(), **held, {});
}

absl::Status Shipper::CopyLogs(ModelFolder& folder, peer::Folder& listing) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> timelines, folder.ListLogs());
  for (const uint64_t timeline : timelines) {
    const absl::StatusOr<std::shared_ptr<Log>> log = folder.ReadLog(timeline);
    if (absl::IsNotFound(log.status())) continue;
    // A restore replaces a damaged log, which is removed only after the restore has been copied. So
    // an old log's damage must not fail the copy.
    if (absl::IsDataLoss(log.status()) && timeline != timelines.back()) continue;
    RETURN_IF_ERROR(log.status());
    (*listing.mutable_logs())[timeline] = (*log)->truncated();
    RETURN_IF_ERROR(CopyLog(folder, timeline, *log));
  }
  const std::shared_ptr<Lanes> lanes = LanesOf(folder.id());
  const Turnstile::Turn turn(lanes->frames);
  if (!timelines.empty()) {
    lanes->logs.erase(lanes->logs.begin(), lanes->logs.lower_bound(timelines[0]));
  }
  return absl::OkStatus();
}

absl::Status Shipper::CopyRecords(ModelFolder& folder, std::set<std::string>& kept) {
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, folder.records().List(""));
  peer::Parcel parcel = NewParcel(folder.id());
  parcel.mutable_list_records();
  ASSIGN_OR_RETURN(const peer::Answer theirs, Send(parcel));
  std::map<std::string, std::string> listed;  // What the standby has of each record, serialized.
  std::map<std::string, std::string> keys_by_file;
  const auto note = [&](const stored::RecordFiles& record) {
    listed[record.key()] = record.SerializeAsString();
    std::erase_if(keys_by_file, [&](const auto& each) { return each.second == record.key(); });
    for (const stored::RecordFiles::File& file : record.files()) {
      keys_by_file[file.id()] = record.key();
    }
  };
  for (const stored::RecordFiles& record : theirs.records()) note(record);

  for (const std::string& key : keys) {
    const absl::StatusOr<stored::RecordFiles> files = folder.records().ListFiles(key);
    if (absl::IsNotFound(files.status())) continue;
    kept.insert(key);
    // The record is damaged here, and the standby may have the only good copy.
    if (absl::IsDataLoss(files.status()) && listed.contains(key)) continue;
    RETURN_IF_ERROR(files.status());
    if (listed[key] == files->SerializeAsString()) continue;
    const auto held = folder.records().Hold(key);
    if (absl::IsNotFound(held.status())) continue;
    RETURN_IF_ERROR(held.status());
    RETURN_IF_ERROR(SendRecord(folder.id(), **held, keys_by_file));
    note((*held)->files());
  }
  return absl::OkStatus();
}

absl::Status Shipper::SendRecord(uint64_t model, storage::HeldRecord& record,
                                 const std::map<std::string, std::string>& keys_by_file) {
  const auto& files = record.files().files();
  peer::Parcel parcel = NewParcel(model);
  *parcel.mutable_record()->mutable_files() = record.files();
  auto& shared = *parcel.mutable_record()->mutable_shared();
  for (int file = 0; file < files.size(); ++file) {
    const auto holder = keys_by_file.find(files[file].id());
    if (holder != keys_by_file.end()) shared[file] = holder->second;
  }
  Outgoing outgoing(*this);
  RETURN_IF_ERROR(outgoing.Add(parcel));
  std::vector<std::byte> part;
  for (int file = 0; file < files.size(); ++file) {
    const uint64_t size = shared.contains(file) ? 0 : files[file].bytes();
    for (uint64_t offset = 0; offset < size; offset += part.size()) {
      part.resize(std::min<uint64_t>(kParcelBytes, size - offset));
      RETURN_IF_ERROR(record.Read(file, offset, part));
      RETURN_IF_ERROR(outgoing.Write(part));
    }
  }
  return outgoing.Finish().status();
}

absl::Status Shipper::CopyLog(ModelFolder& folder, uint64_t timeline,
                              const std::shared_ptr<Log>& log) {
  const std::shared_ptr<Lanes> lanes = LanesOf(folder.id());
  const Turnstile::Turn turn(lanes->frames);
  const auto known = lanes->logs.find(timeline);
  if (known != lanes->logs.end()) {
    // The log was reopened after the caller got `log`, and the standby already has more.
    if (known->second.position > log->last_position()) return absl::OkStatus();
    if (known->second.log == log) return CopyFrames(folder.id(), timeline, known->second);
  }
  Progress progress{.log = log};
  absl::StatusOr<std::unique_ptr<Log::Tail>> tail = StateLost("it has not been followed");
  if (known != lanes->logs.end()) tail = log->Follow(progress.position = known->second.position);
  // Until the log is followed, a snapshot may free frames that the standby needs. Then match again.
  while (absl::IsDataLoss(tail.status())) {
    ASSIGN_OR_RETURN(progress.position, Match(folder.id(), timeline, *log));
    tail = log->Follow(progress.position);
  }
  ASSIGN_OR_RETURN(progress.tail, std::move(tail));
  lanes->logs.erase(timeline);
  return CopyFrames(folder.id(), timeline, lanes->logs[timeline] = std::move(progress));
}

// A primary writes each position only once in its term. So if two logs agree on the term of a
// frame, they agree on every frame up to it.
absl::StatusOr<uint64_t> Shipper::Match(uint64_t model, uint64_t timeline, Log& log) {
  peer::Parcel parcel = NewParcel(model, timeline);
  parcel.mutable_describe_log();
  ASSIGN_OR_RETURN(const peer::Answer answer, Send(parcel));
  const peer::Answer::Log& theirs = answer.log();
  const uint64_t truncated = log.truncated();
  if (answer.has_log() && theirs.after() <= truncated && theirs.last() > truncated &&
      theirs.last() <= log.last_position()) {
    const absl::StatusOr<uint64_t> term = log.TermAt(theirs.last());
    if (log.truncated() < theirs.last()) RETURN_IF_ERROR(term.status());
    if (term.ok() && *term == theirs.last_term()) return theirs.last();
  }
  parcel.mutable_begin_log()->set_after(truncated);
  RETURN_IF_ERROR(Send(parcel).status());
  return truncated;
}

absl::Status Shipper::CopyFrames(uint64_t model, uint64_t timeline, Progress& progress) {
  if (progress.position >= progress.log->last_position()) return absl::OkStatus();
  Outgoing outgoing(*this);
  uint64_t sent = progress.position;
  const auto send = [&](const Log::Frame& frame, Log::LoadChunks /*load*/) {
    const storage::FrameReader& reader = *frame.reader;
    peer::Parcel parcel = NewParcel(model, timeline);
    peer::Parcel::Frame& header = *parcel.mutable_frame();
    header.set_position(sent = frame.position);
    header.set_term(frame.term);
    header.set_entry_bytes(reader.entry().size());
    for (const storage::ChunkNote& chunk : reader.index()) header.add_chunk_bytes(chunk.bytes);
    RETURN_IF_ERROR(outgoing.Add(parcel));
    RETURN_IF_ERROR(outgoing.Write(std::as_bytes(std::span(reader.entry()))));
    return reader.VisitChunks(
        [&](std::span<const std::byte> chunk) { return outgoing.Write(chunk); });
  };
  absl::Status status = progress.tail->Read(absl::ZeroDuration(), send);
  if (status.ok()) status = outgoing.Finish().status();
  if (status.ok()) {
    progress.position = sent;
  } else {
    Cancel();  // The tail has passed these frames, so later calls must fail too.
  }
  return status;
}

}  // namespace stepwell::server
