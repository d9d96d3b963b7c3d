#include "server/standby/receiver.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::server {
namespace {

// A frame's chunks stay in memory until it is synced, so this bounds that memory.
constexpr uint64_t kMostUnsyncedBytes = uint64_t{8} << 20;

absl::Status Malformed() { return InvalidArgument("a shipment's parcels do not fit together"); }

}  // namespace

Receiver::Receiver(Context& context, Comparisons& comparisons)
    : context_(context), comparisons_(comparisons) {}

std::shared_ptr<StandbyFolder> Receiver::FolderOf(uint64_t model) {
  const auto make_room = [this] {
    return std::ranges::any_of(folders(),
                               [](const auto& each) { return each->replayer().LeaveIfIdle(); });
  };
  const absl::MutexLock lock(&mu_);
  std::shared_ptr<StandbyFolder>& folder = folders_[model];
  if (!folder) folder = std::make_shared<StandbyFolder>(context_, model, comparisons_, make_room);
  return folder;
}

std::vector<std::shared_ptr<StandbyFolder>> Receiver::folders() const {
  const absl::MutexLock lock(&mu_);
  std::vector<std::shared_ptr<StandbyFolder>> all;
  all.reserve(folders_.size());
  for (const auto& [model, folder] : folders_) all.push_back(folder);
  return all;
}

absl::Status Receiver::Remove(StandbyFolder& folder) {
  RETURN_IF_ERROR(folder.Remove());
  folder.replayer().Stop();
  const absl::MutexLock lock(&mu_);
  folders_.erase(folder.id());
  return absl::OkStatus();
}

absl::Duration Receiver::lag() const {
  const absl::MutexLock lock(&mu_);
  absl::Duration most;
  for (const auto& [model, folder] : folders_) most = std::max(most, folder->replayer().lag());
  return most;
}

void Receiver::Close(bool promoted) {
  const std::vector<std::shared_ptr<StandbyFolder>> all = folders();
  for (const auto& folder : all) folder->replayer().Stop();
  for (const auto& folder : all) {
    std::optional<WarmReplica> warm = promoted ? folder->replayer().Finish() : std::nullopt;
    folder->CloseLogs();
    if (warm) context_.warm->Put(folder->id(), *std::move(warm));
    folder->replayer().Reset();
  }
  const absl::MutexLock lock(&mu_);
  folders_.clear();
}

absl::Status Receiver::Delivery::Take(const peer::Parcel& parcel) {
  if (parcel.kind_case() != peer::Parcel::KIND_NOT_SET) RETURN_IF_ERROR(Act(parcel));
  return Fill(std::as_bytes(std::span(parcel.bytes())));
}

absl::Status Receiver::Delivery::Act(const peer::Parcel& parcel) {
  if (piece_ < sizes_.size()) return Malformed();
  storage::Volume& volume = receiver_.context_.volume;
  if (parcel.has_label()) {
    return volume.EditLabel([&](stored::VolumeLabel& label) { label = parcel.label(); });
  }
  if (parcel.has_list_models()) {
    ASSIGN_OR_RETURN(const std::vector<uint64_t> models, volume.ListModels());
    answer_.mutable_models()->Add(models.begin(), models.end());
    return absl::OkStatus();
  }
  if (!folder_) folder_ = receiver_.FolderOf(parcel.model());
  if (folder_->id() != parcel.model()) return Malformed();
  switch (parcel.kind_case()) {
    case peer::Parcel::kListRecords:
      return folder_->ListRecords(answer_);
    case peer::Parcel::kDescribeLog:
      return folder_->DescribeLog(parcel.timeline(), answer_);
    case peer::Parcel::kBeginLog:
      return folder_->BeginLog(parcel.timeline(), parcel.begin_log().after());
    case peer::Parcel::kFrame:
      return BeginFrame(parcel.frame(), parcel.timeline());
    case peer::Parcel::kRecord:
      return BeginRecord(parcel.record());
    case peer::Parcel::kFolder:
      return folder_->Match(parcel.folder());
    case peer::Parcel::kRemove:
      return receiver_.Remove(*folder_);
    default:
      return Malformed();
  }
}

absl::Status Receiver::Delivery::BeginFrame(const peer::Parcel::Frame& frame, uint64_t timeline) {
  if (!log_) {
    log_ = folder_->log(timeline);
    added_ = log_ ? log_->last_position() : 0;
  }
  if (!log_ || frame.position() != added_ + 1) return Unavailable("it has missed a frame");
  sizes_ = {frame.entry_bytes()};
  sizes_.insert(sizes_.end(), frame.chunk_bytes().begin(), frame.chunk_bytes().end());
  const uint64_t limit = receiver_.context_.workspace.budget.limit();
  uint64_t total = 0;
  for (const uint64_t size : sizes_) total += std::min(size, limit + 1);
  if (total > limit) {
    return ResourceExhausted(
        "a step does not fit in the standby's memory; give it the primary's --memory-limit");
  }
  piece_ = filled_ = 0;
  term_ = frame.term();
  entry_.clear();
  for (const uint64_t size : frame.chunk_bytes()) {
    chunks_.push_back(receiver_.context_.workspace.device.Allocate(size));
  }
  return FinishPieces();
}

absl::Status Receiver::Delivery::BeginRecord(const peer::Parcel::Record& record) {
  const auto& files = record.files().files();
  ASSIGN_OR_RETURN(record_, folder_->records().BeginCopy(record.files()));
  sizes_.assign(files.size(), 0);
  piece_ = filled_ = 0;
  for (int file = 0; file < files.size(); ++file) {
    if (const auto holder = record.shared().find(file); holder != record.shared().end()) {
      RETURN_IF_ERROR(record_->Share(file, holder->second));
    } else {
      sizes_[file] = files[file].bytes();
    }
  }
  return FinishPieces();
}

absl::Status Receiver::Delivery::Fill(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    if (piece_ == sizes_.size()) return Malformed();
    const auto taken = bytes.first(std::min<uint64_t>(bytes.size(), sizes_[piece_] - filled_));
    if (record_) {
      RETURN_IF_ERROR(record_->Append(static_cast<int>(piece_), taken));
    } else if (piece_ == 0) {
      entry_.append(reinterpret_cast<const char*>(taken.data()), taken.size());
    } else {
      std::memcpy(chunks_[piece_ - 1]->bytes().data() + filled_, taken.data(), taken.size());
    }
    filled_ += taken.size();
    bytes = bytes.subspan(taken.size());
    RETURN_IF_ERROR(FinishPieces());
  }
  return absl::OkStatus();
}

absl::Status Receiver::Delivery::FinishPieces() {
  for (; piece_ < sizes_.size() && filled_ == sizes_[piece_]; filled_ = 0) ++piece_;
  if (piece_ < sizes_.size()) return absl::OkStatus();
  return record_ ? std::exchange(record_, nullptr)->Commit() : StoreFrame();
}

absl::Status Receiver::Delivery::StoreFrame() {
  stored::LogEntry entry;
  if (!entry.ParseFromString(entry_)) return Malformed();
  ASSIGN_OR_RETURN(added_, log_->Add(term_, entry, std::exchange(chunks_, {})));
  if (log_->unsynced_bytes() > kMostUnsyncedBytes) RETURN_IF_ERROR(log_->Sync(added_));
  if (entry.has_captured()) log_->Cut();
  return absl::OkStatus();
}

absl::StatusOr<peer::Answer> Receiver::Delivery::Finish() {
  if (piece_ < sizes_.size()) return Malformed();
  if (log_) {
    RETURN_IF_ERROR(log_->Sync(added_));
    folder_->replayer().OnFrames();
  }
  return std::move(answer_);
}

}  // namespace stepwell::server
