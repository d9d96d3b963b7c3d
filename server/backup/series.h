// The rules by which the copies of one lead share a series of backups. Every call blocks.

#pragma once

#include "absl/status/statusor.h"
#include "server/backup/archive.h"

namespace stepwell::server {

// The manifests of the series that `own` is of, or would be. InvalidArgument if one is of a later
// term, since this server has then been replaced and must write and remove nothing there.
absl::StatusOr<Archive::Manifests> ListOwnSeries(Archive& archive, const BackupName& own);

// Writes the manifest of backup `name`, whose objects are all there, and returns the series with
// it. If the series has a later backup by then, it takes the manifest back and fails.
absl::StatusOr<Archive::Manifests> CommitBackup(Archive& archive, const BackupName& name,
                                                const stored::BackupManifest& manifest);

// Removes all but the last `keep` of `series`, which CommitBackup has returned, and then the
// objects that none of those needs. If one of those cannot be read, it fails and removes no object.
//
// The caller must have been confirmed as the primary since the commit. Any later primary then
// builds on the newest of `series`, so it needs no object that goes.
absl::Status RemoveOldBackups(Archive& archive, Archive::Manifests series, size_t keep);

}  // namespace stepwell::server
