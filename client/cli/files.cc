#include "client/cli/files.h"

#include <algorithm>
#include <iostream>

#include "proto/tensors.h"

namespace stepwell::cli {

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
