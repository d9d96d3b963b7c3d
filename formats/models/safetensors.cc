// safetensors: the length of a JSON header, the header, and the values back to back.

#include <algorithm>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/formats.h"

namespace stepwell::storage {
namespace {

constexpr const char* kMetadataKey = "__metadata__";

// Transformers takes a file with no metadata, but if there is any it wants to find this. So a file
// that would have only the manifest gets this too.
std::map<std::string, std::string> WithFormat(const std::string& manifest) {
  return {{kManifestKey, manifest}, {"format", "pt"}};
}

absl::StatusOr<Contents> ReadIndexedFile(const std::string& name,
                                         const std::filesystem::path& folder) {
  // An index that was downloaded must not be able to name any file on this machine.
  if (!IsPrintable(name) || name.find('/') != std::string::npos) {
    return StateLost("it is not a file beside the index");
  }
  if (name.ends_with(".bin")) return InvalidArgument("it is a pickle; use the .safetensors index");
  ASSIGN_OR_RETURN(const std::shared_ptr<const SharedFile> file, SharedFile::Open(folder / name));
  return ReadSafetensors(file);
}

}  // namespace

absl::StatusOr<Contents> ReadSafetensors(const std::shared_ptr<const SharedFile>& file) {
  uint64_t header_bytes = 0;
  RETURN_IF_ERROR(file->Read(0, std::as_writable_bytes(std::span(&header_bytes, 1))));
  ASSIGN_OR_RETURN(Json header, ParseHeader(*file, sizeof(header_bytes), header_bytes, false));

  Contents contents{.metadata = StringsOf(header.value(kMetadataKey, Json()))};
  header.erase(kMetadataKey);
  if (const auto manifest = contents.metadata.find(kManifestKey);
      manifest != contents.metadata.end() && contents.metadata == WithFormat(manifest->second)) {
    contents.metadata.erase("format");
  }
  ASSIGN_OR_RETURN(contents.tensors, ListTensors(header));
  uint64_t end = sizeof(header_bytes) + header_bytes;
  RETURN_IF_ERROR(Locate(contents.tensors, file, end));
  for (const FileTensor& tensor : contents.tensors) end += tensor.bytes();
  if (end != file->size()) return StateLost("it has ", file->size() - end, " bytes of no tensor");
  return contents;
}

absl::StatusOr<Contents> ReadIndex(const Json& index, const std::filesystem::path& folder) {
  const auto homes = index.at("weight_map").get<std::map<std::string, std::string>>();
  std::set<std::string> files;
  for (const auto& [tensor, file] : homes) files.insert(file);

  Contents whole;
  std::set<std::string> found;
  for (const std::string& file : files) {
    absl::StatusOr<Contents> part = ReadIndexedFile(file, folder);
    RETURN_IF_ERROR(Annotate(part.status(), "its part ", Quoted(file)));
    part->metadata.erase(kManifestKey);  // It cannot describe the whole.
    whole.metadata.merge(part->metadata);
    for (FileTensor& tensor : part->tensors) {
      const auto home = homes.find(tensor.name);
      if (home == homes.end() || home->second != file) {
        return StateLost(Quoted(file), " has tensor ", Quoted(tensor.name), ", and the index does ",
                         "not say so");
      }
      found.insert(tensor.name);
      whole.tensors.push_back(std::move(tensor));
    }
  }
  for (const auto& [tensor, file] : homes) {
    if (!found.contains(tensor)) return StateLost(Quoted(file), " lacks tensor ", Quoted(tensor));
  }
  return whole;
}

absl::Status WriteSafetensors(const Contents& contents, ByteSink& sink) {
  // The widest types first, so that every tensor is aligned for a reader that maps the file.
  std::vector<FileTensor> tensors = contents.tensors;
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& each) {
    return each.type.bytes * (each.complex ? 2 : 1);
  });

  Json header = {{kMetadataKey, contents.metadata}};
  if (contents.metadata.size() == 1 && contents.metadata.contains(kManifestKey)) {
    header[kMetadataKey] = WithFormat(contents.metadata.at(kManifestKey));
  }
  uint64_t end = 0;
  for (const FileTensor& tensor : tensors) {
    const uint64_t start = std::exchange(end, end + tensor.bytes());
    const Json entry = {{"dtype", tensor.ListedType()},
                        {"shape", tensor.ListedShape()},
                        {"data_offsets", {start, end}}};
    if (!header.emplace(tensor.name, entry).second) {
      return InvalidArgument("the file would have two entries called ", Quoted(tensor.name));
    }
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t header_bytes = text.size();
  if (header_bytes > 100'000'000) return InvalidArgument("the header would be over 100 MB");
  RETURN_IF_ERROR(sink.Write(std::as_bytes(std::span(&header_bytes, 1))));
  RETURN_IF_ERROR(sink.Write(text));
  for (const FileTensor& tensor : tensors) {
    RETURN_IF_ERROR(
        tensor.WriteTo([&](std::span<const std::byte> piece) { return sink.Write(piece); }));
  }
  return absl::OkStatus();
}

}  // namespace stepwell::storage
