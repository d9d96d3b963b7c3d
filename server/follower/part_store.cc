#include "server/follower/part_store.h"

#include <limits>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/model/model_store.h"

namespace stepwell::server {
namespace {

constexpr const char* kParts = "part/";

}  // namespace

absl::StatusOr<std::set<uint64_t>> PartStore::ListModels(storage::Volume& volume) {
  ASSIGN_OR_RETURN(std::set<uint64_t> models, ListIds(volume.recorder(), kParts));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> journaled, volume.journal().Models());
  models.insert(journaled.begin(), journaled.end());
  return models;
}

absl::StatusOr<storage::LoadedRecord> PartStore::Load(uint64_t record) const {
  auto loaded = context_.volume.recorder().Load(Key(record), context_.workspace.device);
  if (!absl::IsNotFound(loaded.status())) return loaded;
  return StateLost("it lacks its part of a snapshot or checkpoint, so its data directory is older ",
                   "than the cluster; put back the right one");
}

absl::Status PartStore::Save(const stored::Manifest& manifest, ChunkSource& chunks) const {
  const std::string key = Key(manifest.model().ticket());
  storage::Recorder& recorder = context_.volume.recorder();
  const absl::StatusOr<stored::Manifest> present = recorder.Describe(key);
  if (!present.ok() || present->model().journal_position() < manifest.model().journal_position()) {
    RETURN_IF_ERROR(recorder.Record(key, manifest, chunks));
  }
  context_.Pass(Point::kSaved);
  return absl::OkStatus();
}

absl::Status PartStore::Prune(uint64_t snapshot, const std::set<uint64_t>& kept,
                              uint64_t bound) const {
  storage::Recorder& recorder = context_.volume.recorder();
  ASSIGN_OR_RETURN(const stored::Manifest manifest, recorder.Describe(Key(snapshot)));
  ASSIGN_OR_RETURN(const std::set<uint64_t> records, ListIds(recorder, Prefix()));
  for (const uint64_t record : records) {
    if (record >= bound || record == snapshot || kept.contains(record)) continue;
    RETURN_IF_ERROR(recorder.Remove(Key(record)));
  }
  return context_.volume.journal().Truncate(model_, manifest.model().journal_position());
}

absl::Status PartStore::Remove(uint64_t record) const {
  const absl::Status removed = context_.volume.recorder().Remove(Key(record));
  return absl::IsNotFound(removed) ? absl::OkStatus() : removed;
}

absl::Status PartStore::RemoveAll() const {
  ASSIGN_OR_RETURN(const auto keys, context_.volume.recorder().List(Prefix()));
  for (const std::string& key : keys) RETURN_IF_ERROR(context_.volume.recorder().Remove(key));
  context_.volume.journal().Cut(model_);
  return context_.volume.journal().Truncate(model_, std::numeric_limits<uint64_t>::max());
}

std::string PartStore::Prefix() const { return absl::StrCat(kParts, model_, "/"); }

std::string PartStore::Key(uint64_t record) const { return absl::StrCat(Prefix(), record); }

}  // namespace stepwell::server
