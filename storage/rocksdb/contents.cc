#include "storage/rocksdb/contents.h"

#include <string_view>

#include <google/protobuf/unknown_field_set.h>
#include <xxhash.h>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

// The file is a checksum, in hexadecimal, of the rest, which is a protobuf message with these
// fields. The last two alternate.
enum Field : uint8_t { kManifest = 1, kHomes, kRowCatalog, kFileName, kFileSize };
constexpr const char* kContentsFile = "contents";
constexpr size_t kChecksumDigits = 16;

std::string Sealed(const std::string& body) {
  return absl::StrCat(absl::Hex(XXH3_64bits(body.data(), body.size()), absl::kZeroPad16), body);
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
      contents.file_sizes[name] = field.varint();
    } else if (field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      const std::string_view value = field.length_delimited();
      if (field.number() == kManifest)
        sound = contents.manifest.ParseFromString(std::string(value));
      if (field.number() == kHomes) contents.homes = value;
      if (field.number() == kRowCatalog) contents.row_catalog = value;
      if (field.number() == kFileName) name = value;
    }
  }
  if (!sound || std::ssize(contents.homes) != contents.manifest.tensors_size()) {
    return StateLost((directory / kContentsFile).string(), " is damaged");
  }
  for (const auto& [table, expected] : contents.file_sizes) {
    uint64_t size = 0;
    RETURN_IF_ERROR(FromRocks(disk.env.GetFileSize(directory / table, &size)));
    if (size == expected) continue;
    return StateLost((directory / table).string(), " has ", size, " bytes instead of ", expected);
  }
  return contents;
}

absl::Status RecordContents::Write(RocksDisk& disk, const RocksDisk::Path& directory) {
  google::protobuf::UnknownFieldSet fields;
  fields.AddLengthDelimited(kManifest, manifest.SerializeAsString());
  fields.AddLengthDelimited(kHomes, homes);
  fields.AddLengthDelimited(kRowCatalog, row_catalog);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, disk.List(directory));
  for (const std::string& name : names) {
    RETURN_IF_ERROR(FromRocks(disk.env.GetFileSize(directory / name, &file_sizes[name])));
    fields.AddLengthDelimited(kFileName, name);
    fields.AddVarint(kFileSize, file_sizes[name]);
  }
  std::string body;
  if (!fields.SerializeToString(&body)) return InvalidArgument("its manifest is too large");
  return FromRocks(rocksdb::WriteStringToFile(&disk.env, Sealed(body), directory / kContentsFile,
                                              /*should_sync=*/true));
}

}  // namespace stepwell::storage
