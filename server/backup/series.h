// The rules by which the copies of one lead share a series of backups. Every call blocks.

#pragma once

#include "absl/status/statusor.h"
#include "server/backup/archive.h"

namespace stepwell::server {

// Lists the manifests in the series of `own`, which need not exist yet. Fails with InvalidArgument
// if one has a later term: this server has then been replaced, and must not change the series.
absl::StatusOr<Archive::Manifests> ListOwnSeries(Archive& archive, const BackupName& own);

// Writes the manifest of backup `name`, whose objects must all be stored, and returns the series
// including it. If the series has a later backup by then, it removes the manifest again and fails.
absl::StatusOr<Archive::Manifests> CommitBackup(Archive& archive, const BackupName& name,
                                                const stored::BackupManifest& manifest);

// Removes all but the last `keep` backups of `series`, which CommitBackup returned, and then the
// objects that no kept backup needs. If a kept manifest cannot be read, it fails and removes no
// object.
//
// The caller must have confirmed since the commit that it is still the primary. Any later primary
// then builds on the newest backup of `series`, so it needs none of the removed objects.
absl::Status RemoveOldBackups(Archive& archive, Archive::Manifests series, size_t keep);

}  // namespace stepwell::server
