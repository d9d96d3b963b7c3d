#include "server/backup/directory_store.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"
#include "storage/file_system.h"

namespace stepwell::server {
namespace {

class DirectoryStore final : public ObjectStore {
 public:
  using Path = storage::FileSystem::Path;
  using Mode = storage::FileSystem::Mode;

  DirectoryStore(Path directory, const absl::Notification& cancelled)
      : directory_(std::move(directory)), cancelled_(cancelled) {}

  absl::Status Put(const std::string& key, uint64_t bytes, Source source) override {
    const Path path = directory_ / key;
    const Path draft = path.string() + ".new";
    RETURN_IF_ERROR(files_->MakeDirectory(path.parent_path()));
    absl::Cleanup discard = [&] { files_->Remove(draft).IgnoreError(); };
    ASSIGN_OR_RETURN(const auto file, files_->Open(draft, Mode::kCreate));
    RETURN_IF_ERROR(InPieces(bytes, [&](uint64_t offset, std::span<std::byte> piece) {
      RETURN_IF_ERROR(source(piece));
      return file->Write(offset, piece);
    }));
    RETURN_IF_ERROR(file->Sync());
    RETURN_IF_ERROR(files_->Rename(draft, path));
    std::move(discard).Cancel();
    return files_->SyncDirectory(path.parent_path());
  }

  absl::Status Get(const std::string& key, uint64_t bytes, Sink sink) override {
    ASSIGN_OR_RETURN(const auto file, files_->Open(directory_ / key, Mode::kRead));
    return InPieces(bytes, [&](uint64_t offset, std::span<std::byte> piece) {
      RETURN_IF_ERROR(file->Read(offset, piece));
      return sink(piece);
    });
  }

  absl::StatusOr<Listing> List(const std::string& folder, const std::string& prefix) override {
    Listing listing;
    const absl::StatusOr<std::vector<std::string>> names = files_->List(directory_ / folder);
    if (absl::IsNotFound(names.status())) return listing;
    RETURN_IF_ERROR(names.status());
    for (const std::string& name : *names) {
      if (!name.starts_with(prefix)) continue;
      const auto file = files_->Open(directory_ / folder / name, Mode::kRead);
      if (absl::IsNotFound(file.status())) continue;  // Its server has removed it since.
      RETURN_IF_ERROR(file.status());
      ASSIGN_OR_RETURN(listing[name], (*file)->Size());
    }
    return listing;
  }

  absl::Status Remove(const std::string& key) override {
    RETURN_IF_ERROR(CheckNotCancelled());
    const Path path = directory_ / key;
    RETURN_IF_ERROR(files_->Remove(path));
    const absl::Status synced = files_->SyncDirectory(path.parent_path());
    return absl::IsNotFound(synced) ? absl::OkStatus() : synced;
  }

 private:
  static constexpr uint64_t kPieceBytes = uint64_t{1} << 20;

  absl::Status CheckNotCancelled() const {
    return cancelled_.HasBeenNotified() ? absl::CancelledError("the transfer was cancelled")
                                        : absl::OkStatus();
  }

  absl::Status InPieces(
      uint64_t bytes, absl::FunctionRef<absl::Status(uint64_t, std::span<std::byte>)> move) const {
    std::vector<std::byte> buffer(std::min(bytes, kPieceBytes));
    for (uint64_t offset = 0; offset < bytes; offset += kPieceBytes) {
      RETURN_IF_ERROR(CheckNotCancelled());
      RETURN_IF_ERROR(move(offset, std::span(buffer).first(std::min(kPieceBytes, bytes - offset))));
    }
    return absl::OkStatus();
  }

  const Path directory_;
  const absl::Notification& cancelled_;
  const std::unique_ptr<storage::FileSystem> files_ = storage::NewPosixFileSystem();
};

}  // namespace

std::unique_ptr<ObjectStore> NewDirectoryStore(std::filesystem::path directory,
                                               const absl::Notification& cancelled) {
  return std::make_unique<DirectoryStore>(std::move(directory), cancelled);
}

}  // namespace stepwell::server
