#include "server/backup/series.h"

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::server {

absl::StatusOr<Archive::Manifests> ListOwnSeries(Archive& archive, const BackupName& own) {
  ASSIGN_OR_RETURN(Archive::Manifests series, archive.ListManifests(own.series));
  if (series.empty() || series.rbegin()->first.term <= own.term) return series;
  return InvalidArgument("backup ", series.rbegin()->first.ToString(),
                         " is a later primary's, and this server is of term ", own.term);
}

absl::StatusOr<Archive::Manifests> CommitBackup(Archive& archive, const BackupName& name,
                                                const stored::BackupManifest& manifest) {
  RETURN_IF_ERROR(archive.WriteManifest(manifest));
  // A server removes objects only after it has written its manifest and listed the series. So
  // either another server sees this manifest and keeps its objects, or its manifest is listed here.
  ASSIGN_OR_RETURN(Archive::Manifests series, archive.ListManifests(name.series));
  if (!series.contains(name)) return Unavailable("its manifest was written, and is not listed");
  if (series.rbegin()->first == name) return series;
  RETURN_IF_ERROR(archive.RemoveManifest(name));
  return Unavailable("another server has taken the later backup ",
                     series.rbegin()->first.ToString());
}

absl::Status RemoveOldBackups(Archive& archive, Archive::Manifests series, size_t keep) {
  const BackupName newest = series.rbegin()->first;
  for (; series.size() > keep; series.erase(series.begin())) {
    RETURN_IF_ERROR(archive.RemoveManifest(series.begin()->first));
  }
  ASSIGN_OR_RETURN(ObjectStore::Listing unneeded, archive.ListObjects(newest.series));
  for (const auto& [name, bytes] : series) {
    ASSIGN_OR_RETURN(const stored::BackupManifest manifest, archive.ReadManifest(name, bytes));
    for (const stored::BackupManifest::Model& model : manifest.models()) {
      for (const Archive::File* file : FilesOf(model)) unneeded.erase(file->object());
    }
  }
  for (const auto& [object, bytes] : unneeded) {
    // A later backup may be under way, and have no manifest yet.
    const std::optional<BackupName> writer = BackupName::OfObject(object);
    if (writer && *writer <= newest) RETURN_IF_ERROR(archive.RemoveObject(object));
  }
  return absl::OkStatus();
}

}  // namespace stepwell::server
