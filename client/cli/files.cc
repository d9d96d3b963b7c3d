#include "client/cli/files.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/checksums.h"
#include "formats/models/conflicts.h"
#include "proto/tensors.h"

namespace stepwell::cli {
namespace {

absl::StatusOr<storage::Contents> OpenContents(const std::filesystem::path& path) {
  if (path != kStandardStream) return storage::ReadContents(path);
  if (isatty(STDIN_FILENO) != 0) return InvalidArgument("it is a terminal; redirect a file to it");
  ASSIGN_OR_RETURN(const auto copy, storage::SharedFile::Drain(STDIN_FILENO));
  return storage::ReadContents(copy, ".");
}

absl::Status CheckValues(const LoadedFile& file, bool edited) {
  const auto conflicts = [&] { return storage::CheckNoConflicts(file.contents, file.record); };
  if (edited || file.record.manifest.checksums().empty()) return conflicts();
  absl::Status verified = storage::VerifyChecksums(file.contents, file.record);
  if (verified.code() != StateLost.code) return verified;
  // It is no use to suggest --edited alone for a file that would then be refused.
  const absl::Status conflict = conflicts();
  return StateLost(verified.message(), ", so the file is damaged; if it was changed on purpose, ",
                   "give --edited", conflict.ok() ? "" : ", and see to this: ", conflict.message());
}

absl::StatusOr<LoadedFile> OpenAndCheck(const std::filesystem::path& path, bool edited) {
  LoadedFile file;
  ASSIGN_OR_RETURN(file.contents, OpenContents(path));
  ASSIGN_OR_RETURN(file.record, storage::ToRecord(file.contents));
  RETURN_IF_ERROR(CheckValues(file, edited));
  return file;
}

}  // namespace

absl::StatusOr<LoadedFile> LoadFile(const std::filesystem::path& path, bool edited) {
  if (std::error_code ignored; path != kStandardStream) {
    if (!std::filesystem::exists(path, ignored)) return NotFound("there is no file ", Quoted(path));
    if (std::filesystem::is_directory(path, ignored)) {
      return InvalidArgument(Quoted(path), " is a folder; name the file in it, such as ",
                             "model.safetensors or model.safetensors.index.json");
    }
  }
  absl::StatusOr<LoadedFile> file = OpenAndCheck(path, edited);
  RETURN_IF_ERROR(Annotate(file.status(), "cannot read ",
                           path == kStandardStream ? "standard input" : Quoted(path)));
  return file;
}

bool HasRowState(const std::vector<storage::TableColumns>& tables) {
  return std::ranges::any_of(tables,
                             [](const auto& table) { return table.rows.floats.size() > 1; });
}

size_t TotalChunks(const stored::Manifest& manifest) {
  size_t count = 0;
  for (const v1::Tensor& tensor : manifest.tensors()) count += ChunkCount(ElementCount(tensor));
  return count;
}

uint64_t FramedBytes(const stored::Manifest& manifest) {
  uint64_t bytes = 0;
  for (const v1::Tensor& tensor : manifest.tensors()) {
    bytes += ElementCount(tensor) * ElementBytes(FromProto(tensor.dtype()));
  }
  for (const v1::Attachment& attachment : manifest.attachments()) {
    if (HasFramedContents(attachment)) bytes += attachment.size();
  }
  return bytes;
}

std::filesystem::path CompanionOf(const std::filesystem::path& module) {
  const auto format = storage::FormatForName(module);
  std::string path = module;
  const size_t ending = format.ok() ? std::string(FormatName(*format)).size() + 1 : 0;
  return path.insert(path.size() - ending, "-optim");
}

void Warn(const std::string& message) { std::cerr << "stepwell: warning: " << message << '\n'; }

void WarnOfHalfState() {
  Warn(
      "half precision damages optimizer state: small values of Adam's second moment become 0, and "
      "the next steps too large; use full precision, or only the weights");
}

}  // namespace stepwell::cli
