#include "storage/volume/volume.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "storage/format_version.h"
#include "storage/volume/model_folder.h"

namespace stepwell::storage {

Volume::Volume(FileSystem& files, RecordStores& stores, FileSystem::Path directory,
               const stored::VolumeLabel& label)
    : files_(files), stores_(stores), directory_(std::move(directory)), label_(label) {}

absl::StatusOr<std::unique_ptr<Volume>> Volume::Open(FileSystem& files, RecordStores& stores,
                                                     const FileSystem::Path& directory) {
  stored::VolumeLabel label;
  const absl::Status read = ReadMessageFile(files, directory / kLabelFile, label);
  if (absl::IsDataLoss(read)) {
    return StateLost("its file \"", kLabelFile,
                     "\" is damaged; put that back from a backup or, on ",
                     "a server that is alone, remove it, which loses no model");
  }
  if (!absl::IsNotFound(read)) RETURN_IF_ERROR(read);
  if (label.format_version() > kFormatVersion) {
    return absl::UnimplementedError(absl::StrCat(
        "written in the newer format ", label.format_version(),
        ", and this release reads up to format ", kFormatVersion, "; upgrade Stepwell"));
  }
  RETURN_IF_ERROR(files.MakeDirectory(directory / kModelsFolder));
  auto volume = std::make_unique<Volume>(files, stores, directory, label);
  if (read.ok()) {
    // Whoever saved the label may have died before the sync.
    RETURN_IF_ERROR(files.SyncDirectory(directory));
    return volume;
  }
  RETURN_IF_ERROR(volume->EditLabel([](stored::VolumeLabel& fresh) {
    fresh.set_format_version(kFormatVersion);
    fresh.set_id(RandomId());
    // Generations are times, so this covers those of any models that are here already.
    fresh.set_last_generation(absl::ToUnixMicros(absl::Now()));
  }));
  return volume;
}

stored::VolumeLabel Volume::label() const {
  const absl::MutexLock lock(&mu_);
  return label_;
}

absl::Status Volume::EditLabel(absl::FunctionRef<void(stored::VolumeLabel&)> edit) {
  const absl::MutexLock edit_lock(&edit_mu_);
  stored::VolumeLabel edited = label();
  edit(edited);
  RETURN_IF_ERROR(
      Commit([&] { return WriteMessageFile(files_, directory_ / kLabelFile, edited); }));
  {
    const absl::MutexLock lock(&mu_);
    label_ = std::move(edited);
  }
  return Replicate([](Mirror& mirror) { return mirror.CopyLabel(); });
}

void Volume::MirrorTo(Mirror& mirror, uint64_t term) {
  term_ = term;
  mirror_ = &mirror;
}

absl::Status Volume::Replicate(absl::FunctionRef<absl::Status(Mirror&)> copy) {
  Mirror* const mirror = mirror_;
  if (mirror == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(health());
  absl::Status copied = copy(*mirror);
  const absl::MutexLock lock(&mu_);
  health_.Update(copied);
  return copied;
}

absl::StatusOr<stored::CopyLabel> Volume::ReadCopyLabel() const {
  stored::CopyLabel label;
  const absl::Status read = ReadMessageFile(files_, directory_ / kCopyLabelFile, label);
  if (!absl::IsNotFound(read)) RETURN_IF_ERROR(read);
  return label;
}

absl::Status Volume::WriteCopyLabel(const stored::CopyLabel& label) {
  return Commit([&] { return WriteMessageFile(files_, directory_ / kCopyLabelFile, label); });
}

std::shared_ptr<ModelFolder> Volume::Folder(uint64_t model) {
  const absl::MutexLock lock(&mu_);
  if (std::shared_ptr<ModelFolder> folder = folders_[model].lock()) return folder;
  if (std::has_single_bit(folders_.size())) {
    std::erase_if(folders_, [](const auto& entry) { return entry.second.expired(); });
  }
  auto folder = std::make_shared<ModelFolder>(*this, model);
  folders_[model] = folder;
  return folder;
}

absl::StatusOr<std::vector<uint64_t>> Volume::ListModels() const {
  return ListNumbers(files_, directory_ / kModelsFolder);
}

VolumeStats Volume::Stats() const {
  VolumeStats stats = stores_.Stats();
  stats.disk_bytes = files_.SpaceOf(directory_).capacity;
  return stats;
}

absl::Status Volume::health() const {
  const absl::MutexLock lock(&mu_);
  return health_;
}

absl::Status Volume::Commit(absl::FunctionRef<absl::Status()> write) {
  RETURN_IF_ERROR(health());
  absl::Status status = TimeWrite(write);
  if (status.ok() || absl::IsResourceExhausted(status)) return status;
  const absl::MutexLock lock(&mu_);
  health_.Update(Unavailable("storage takes no more writes until the server restarts, after: ",
                             status.message()));
  return health_;
}

absl::Status Volume::TimeWrite(absl::FunctionRef<absl::Status()> write) {
  if (!mirrored()) return write();
  absl::ReleasableMutexLock lock(&mu_);
  const auto began = writes_.insert(writes_.end(), absl::Now());
  lock.Release();
  const absl::Cleanup ended = [&] {
    const absl::MutexLock relock(&mu_);
    writes_.erase(began);
  };
  return write();
}

absl::Duration Volume::stalled_for() const {
  const absl::MutexLock lock(&mu_);
  return writes_.empty() ? absl::ZeroDuration() : absl::Now() - writes_.front();
}

absl::StatusOr<std::vector<uint64_t>> ListNumbers(FileSystem& files,
                                                  const FileSystem::Path& directory) {
  std::vector<uint64_t> numbers;
  const absl::StatusOr<std::vector<std::string>> names = files.List(directory);
  if (absl::IsNotFound(names.status())) return numbers;
  RETURN_IF_ERROR(names.status());
  for (const std::string& name : *names) {
    if (uint64_t number = 0; absl::SimpleAtoi(name, &number)) numbers.push_back(number);
  }
  std::ranges::sort(numbers);
  return numbers;
}

}  // namespace stepwell::storage
