#include "storage/rocksdb/contents.h"

#include <string_view>

#include <google/protobuf/unknown_field_set.h>
#include <xxhash.h>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

// The file is a checksum, in hexadecimal, of the rest, which is a protobuf message with these
// fields. The last three are repeated for each file.
enum Field : uint8_t { kManifest = 1, kHomes, kRowCatalog, kFileName, kFileSize, kFileId };
constexpr const char* kContentsFile = "contents";
constexpr size_t kChecksumDigits = 16;

std::string Sealed(const std::string& body) {
  return absl::StrCat(absl::Hex(XXH3_64bits(body.data(), body.size()), absl::kZeroPad16), body);
}

// A table file ends with its properties, which have a number that RocksDB never gives another.
absl::StatusOr<std::string> IdOfTable(RocksDisk& disk, const RocksDisk::Path& path, uint64_t size) {
  constexpr uint64_t kEndBytes = uint64_t{16} << 10;
  std::string end(std::min(size, kEndBytes), '\0');
  RETURN_IF_ERROR(disk.Read(path, size - end.size(), std::as_writable_bytes(std::span(end))));
  const XXH128_hash_t hash = XXH3_128bits_withSeed(end.data(), end.size(), size);
  return absl::StrCat(absl::Hex(hash.high64, absl::kZeroPad16),
                      absl::Hex(hash.low64, absl::kZeroPad16));
}

}  // namespace

absl::StatusOr<RecordContents> RecordContents::Read(RocksDisk& disk,
                                                    const RocksDisk::Path& directory) {
  std::string file;
  RETURN_IF_ERROR(
      FromRocks(rocksdb::ReadFileToString(&disk.env, directory / kContentsFile, &file)));
  const std::string body = file.substr(std::min(file.size(), kChecksumDigits));
  google::protobuf::UnknownFieldSet fields;
  bool sound = Sealed(body) == file && fields.ParseFromString(body);
  RecordContents contents;
  std::string name;
  for (int i = 0; sound && i < fields.field_count(); ++i) {
    const google::protobuf::UnknownField& field = fields.field(i);
    if (field.type() == google::protobuf::UnknownField::TYPE_VARINT) {
      contents.tables[name].set_bytes(field.varint());
    } else if (field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      const std::string_view value = field.length_delimited();
      if (field.number() == kManifest)
        sound = contents.manifest.ParseFromString(std::string(value));
      if (field.number() == kHomes) contents.homes = value;
      if (field.number() == kRowCatalog) contents.row_catalog = value;
      if (field.number() == kFileName) contents.tables[name = value].set_name(std::string(value));
      if (field.number() == kFileId) contents.tables[name].set_id(std::string(value));
    }
  }
  if (!sound || std::ssize(contents.homes) != contents.manifest.tensors_size()) {
    return StateLost((directory / kContentsFile).string(), " is damaged");
  }
  for (const auto& [table, expected] : contents.tables) {
    uint64_t size = 0;
    RETURN_IF_ERROR(FromRocks(disk.env.GetFileSize(directory / table, &size)));
    if (size == expected.bytes()) continue;
    return StateLost((directory / table).string(), " has ", size, " bytes instead of ",
                     expected.bytes());
  }
  contents.own.set_name(kContentsFile);
  contents.own.set_bytes(file.size());
  contents.own.set_id(file.substr(0, kChecksumDigits));
  return contents;
}

absl::Status RecordContents::Write(RocksDisk& disk, const RocksDisk::Path& directory) {
  google::protobuf::UnknownFieldSet fields;
  fields.AddLengthDelimited(kManifest, manifest.SerializeAsString());
  fields.AddLengthDelimited(kHomes, homes);
  fields.AddLengthDelimited(kRowCatalog, row_catalog);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, disk.List(directory));
  for (const std::string& name : names) {
    uint64_t size = 0;
    RETURN_IF_ERROR(FromRocks(disk.env.GetFileSize(directory / name, &size)));
    ASSIGN_OR_RETURN(const std::string id, IdOfTable(disk, directory / name, size));
    fields.AddLengthDelimited(kFileName, name);
    fields.AddVarint(kFileSize, size);
    fields.AddLengthDelimited(kFileId, id);
  }
  std::string body;
  if (!fields.SerializeToString(&body)) return InvalidArgument("its manifest is too large");
  return FromRocks(rocksdb::WriteStringToFile(&disk.env, Sealed(body), directory / kContentsFile,
                                              /*should_sync=*/true));
}

}  // namespace stepwell::storage
