#include "storage/rocksdb/witness.h"

#include "base/status_macros.h"
#include "storage/rocksdb/coding.h"
#include "storage/rocksdb/rocks_status.h"

namespace stepwell::storage {

uint64_t Witness::Read(rocksdb::Env& env, const std::string& path) {
  std::string contents;
  if (!rocksdb::ReadFileToString(&env, path, &contents).ok()) return 0;
  Decoder fields(contents);
  const uint64_t sequence = fields.Number();
  const uint64_t complement = fields.Number();
  return fields.ok() && complement == ~sequence ? sequence : 0;
}

absl::StatusOr<std::unique_ptr<Witness>> Witness::Open(rocksdb::Env& env, const std::string& path) {
  if (env.FileExists(path).IsNotFound()) {
    RETURN_IF_ERROR(FromRocks(rocksdb::WriteStringToFile(&env, "", path)));
  }
  std::unique_ptr<rocksdb::RandomRWFile> file;
  RETURN_IF_ERROR(FromRocks(env.NewRandomRWFile(path, &file, rocksdb::EnvOptions())));
  return std::make_unique<Witness>(std::move(file));
}

void Witness::Note(uint64_t sequence) {
  const absl::MutexLock lock(&mu_);
  // A failure only leaves the witness behind, which it is allowed to be.
  if (sequence > noted_ && file_->Write(0, Encode("", sequence, ~sequence)).ok()) noted_ = sequence;
}

}  // namespace stepwell::storage
