#include "formats/models/naming.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/attachment_tensors.h"
#include "formats/models/burn_ids.h"
#include "formats/models/burn_state.h"
#include "formats/models/checksums.h"
#include "formats/models/published.h"
#include "proto/tensors.h"
#include "storage/format_version.h"
#include "storage/recorder.h"

namespace stepwell::storage {
namespace {

constexpr const char* kStatePrefix = "optimizer";
constexpr const char* kCountSlot = "step";
// These are named like slots, and are one number for a whole parameter.
constexpr std::array<std::string_view, 3> kScalars = {"eta", "mu", "mu_product"};

// In safetensors, which has it as optimizer/SLOT/NAME.
bool NamesState(const std::string& name) {
  return name.starts_with(absl::StrCat(kStatePrefix, "/")) && std::ranges::count(name, '/') >= 2;
}

absl::Status AddNamed(const FileRecord& record, Contents& contents) {
  // A file from elsewhere may have brought a copy of a tied weight, which training has left behind.
  std::set<std::string> aliases;
  for (const v1::Tensor& spec : record.manifest.tensors()) {
    aliases.insert(spec.aliases().begin(), spec.aliases().end());
  }
  std::set<std::string> counted;
  std::shared_ptr<SharedFile> counts;
  for (size_t index = 0; index < record.values.size(); ++index) {
    const v1::Tensor& spec = record.manifest.tensors(static_cast<int>(index));
    if (spec.role() == v1::ROLE_TABLE) continue;
    FileTensor tensor = record.values[index];
    tensor.id = SpelledIdOf(spec.id(), spec.name());
    if (!IsState(spec)) {
      if (contents.format == FileFormat::kSafetensors && NamesState(spec.name())) {
        return InvalidArgument(Describe(spec),
                               " would be read back as optimizer state; use one of ",
                               "Burn's formats");
      }
      if (!aliases.contains(spec.name())) contents.tensors.emplace_back(tensor).name = spec.name();
      for (const std::string& alias : spec.aliases())
        contents.tensors.emplace_back(tensor).name = alias;
      continue;
    }
    contents.tensors.emplace_back(tensor).name =
        absl::StrCat(kStatePrefix, "/", spec.slot(), "/", spec.name());
    if (!counted.insert(spec.name()).second) continue;
    if (!counts) {
      ASSIGN_OR_RETURN(counts, SharedFile::Temporary());
    }
    const auto add_number = [&](const std::string& name, DType dtype, auto number) {
      contents.tensors.push_back({.name = absl::StrCat(kStatePrefix, "/", name, "/", spec.name()),
                                  .type = ElementTypeOf(dtype),
                                  .source = counts,
                                  .offset = counts->size(),
                                  .source_type = ElementTypeOf(dtype)});
      return counts->Append(std::as_bytes(std::span(&number, 1)));
    };
    RETURN_IF_ERROR(add_number(kCountSlot, DType::kI64, spec.steps()));
    for (const v1::Scalar& scalar : spec.scalars()) {
      RETURN_IF_ERROR(add_number(scalar.name(), DType::kF32, scalar.value()));
    }
  }
  return absl::OkStatus();
}

// Adds `tensor` under its own name and under each of `aliases`, all with one id.
void AddWithAliases(FileTensor tensor,
                    const google::protobuf::RepeatedPtrField<std::string>& aliases,
                    Contents& contents) {
  tensor.id = SpellBurnId(BurnIdOf("", tensor.name));
  contents.tensors.push_back(tensor);
  for (const std::string& alias : aliases) contents.tensors.emplace_back(tensor).name = alias;
}

void AddAttachments(const FileRecord& record, Contents& contents) {
  for (int index = 0; index < record.manifest.attachments_size(); ++index) {
    const v1::Attachment& attachment = record.manifest.attachments(index);
    if (IsWeight(attachment)) {
      AddWithAliases(record.attachments[index], attachment.aliases(), contents);
    } else if (HasContents(attachment)) {
      AddWithAliases(record.attachments[index], {}, contents);
    }
  }
}

absl::Status AddTables(const FileRecord& record, Contents& contents) {
  std::set<std::string> names;
  for (const FileTensor& tensor : contents.tensors) names.insert(tensor.name);
  for (const TableColumns& table : record.tables) {
    const v1::Tensor& spec = record.manifest.tensors(static_cast<int>(table.index));
    const std::string& name = spec.name();
    // Another tensor called NAME.steps would be read back as this table's steps.
    const bool misleading = !table.rows.has_steps() && names.contains(name + ".steps");
    for (FileTensor& column : table.All()) {
      if (misleading || !names.insert(column.name).second) {
        return InvalidArgument("table ", Quoted(name), " needs the name ",
                               Quoted(misleading ? name + ".steps" : column.name),
                               " in a file, and another tensor has it");
      }
      if (table.rows.is_dense()) {
        AddWithAliases(std::move(column), spec.aliases(), contents);
      } else {
        AddWithAliases(std::move(column), {}, contents);
      }
    }
  }
  return absl::OkStatus();
}

v1::Tensor& AddSpec(FileRecord& record, const FileTensor& tensor, const std::string& name) {
  record.values.push_back(tensor);
  v1::Tensor& spec = *record.manifest.add_tensors();
  spec.set_name(name);
  spec.set_id(tensor.id);
  spec.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
  if (tensor.complex || tensor.type.floating != DType::kF32)
    spec.set_file_dtype(tensor.ListedType());
  if (!tensor.type.floating) {
    spec.set_role(v1::ROLE_BUFFER);
    spec.set_dtype(v1::DTYPE_I64);
  }
  return spec;
}

absl::Status AddState(FileRecord& record, const FileTensor& tensor, const std::string& name,
                      const std::string& slot, uint64_t steps) {
  if (!tensor.type.floating) {
    return StateLost("the state ", Quoted(tensor.name), " is of ",
                     tensor.type.opaque ? "floats of under 16 bits" : "integers");
  }
  v1::Tensor& spec = AddSpec(record, tensor, name);
  spec.set_role(v1::ROLE_STATE);
  if (!tensor.complex) spec.clear_file_dtype();
  spec.set_slot(slot);
  spec.set_steps(steps);
  return absl::OkStatus();
}

absl::Status ReadBurnState(Contents& contents, FileRecord& record) {
  ASSIGN_OR_RETURN(const std::vector<BurnSlot> state, TakeBurnState(contents));
  for (const auto& [tensor, slot, steps, optimizer] : state) {
    RETURN_IF_ERROR(AddState(record, *tensor, tensor->id, slot, steps));
    record.manifest.mutable_tensors()->rbegin()->set_optimizer(optimizer);
  }
  return absl::OkStatus();
}

absl::Status ReadScalar(const FileTensor& tensor, const std::string& name, v1::Scalar& scalar) {
  if (!tensor.type.floating || tensor.elements() != 1) {
    return StateLost(Quoted(tensor.name), " is not one float");
  }
  float value = 0;
  RETURN_IF_ERROR(
      tensor.Read(0, std::as_writable_bytes(std::span(&value, 1)), ElementTypeOf(DType::kF32)));
  scalar.set_name(name);
  scalar.set_value(value);
  return absl::OkStatus();
}

absl::Status ReadNamed(const Contents& contents, FileRecord& record) {
  std::vector<std::pair<const FileTensor*, std::vector<std::string>>> state;
  std::map<std::string, uint64_t> counts;
  std::map<std::string, google::protobuf::RepeatedPtrField<v1::Scalar>> scalars;
  for (const FileTensor& tensor : contents.tensors) {
    std::vector<std::string> parts = absl::StrSplit(tensor.name, absl::MaxSplits('/', 2));
    const bool of_state = contents.format == FileFormat::kSafetensors && NamesState(tensor.name);
    if (!of_state && tensor.type.opaque) {
      AddAttachment(record, tensor);
    } else if (!of_state) {
      AddSpec(record, tensor, tensor.name);
    } else if (std::ranges::count(kScalars, parts[1]) > 0) {
      RETURN_IF_ERROR(ReadScalar(tensor, parts[1], *scalars[parts[2]].Add()));
    } else if (parts[1] != kCountSlot) {
      state.emplace_back(&tensor, std::move(parts));
    } else if (!tensor.type.is_integer() || tensor.elements() != 1) {
      return StateLost(Quoted(tensor.name), " is not one integer");
    } else {
      RETURN_IF_ERROR(tensor.Read(0, std::as_writable_bytes(std::span(&counts[parts[2]], 1)),
                                  ElementTypeOf(DType::kI64)));
    }
  }
  for (const auto& [tensor, parts] : state) {
    if (!counts.contains(parts[2]))
      return StateLost(Quoted(tensor->name), " has no count of steps");
    RETURN_IF_ERROR(AddState(record, *tensor, parts[2], parts[1], counts[parts[2]]));
    *record.manifest.mutable_tensors()->rbegin()->mutable_scalars() = scalars[parts[2]];
  }
  return absl::OkStatus();
}

// Float32, unless all the floats are of another type.
DType CommonFloatType(const Contents& contents) {
  std::set<DType> types;
  for (const FileTensor& tensor : contents.tensors) {
    if (tensor.type.floating) types.insert(*tensor.type.floating);
  }
  return types.size() == 1 ? *types.begin() : DType::kF32;
}

// Attachments lose their inline contents, which are tensors, and their places on the server.
absl::StatusOr<std::string> EncodeManifest(stored::Manifest manifest, const Contents& contents) {
  // The file has these as entries of its own, but a Burn record replaces some, such as "format".
  if (manifest.has_job() && !IsBurnRecord(contents.format))
    manifest.mutable_job()->clear_metadata();
  for (v1::Attachment& attachment : *manifest.mutable_attachments()) {
    if (attachment.has_data()) attachment.set_data("");
    attachment.set_step(std::min(attachment.step(), manifest.job().step()));  // 0 without a job.
    attachment.clear_blob();
    attachment.clear_offset();
  }
  ASSIGN_OR_RETURN(const std::string sealed, SealManifest(std::move(manifest), contents));
  return absl::Base64Escape(sealed);
}

// The manifest that was written, with its attachments and tables, which are taken out of `tensors`.
absl::StatusOr<FileRecord> ReadOwnManifest(const std::string& encoded, bool with_deleted,
                                           std::vector<FileTensor>& tensors) {
  FileRecord own;
  std::string bytes;
  if (!absl::Base64Unescape(encoded, &bytes) || !own.manifest.ParseFromString(bytes) ||
      !IsSealIntact(bytes, own.manifest)) {
    return StateLost("its metadata \"", kManifestKey, "\" is damaged");
  }
  RETURN_IF_ERROR(CheckNotNewer(own.manifest.metadata()));
  ASSIGN_OR_RETURN(own.attachments, TakeAttachments(own.manifest, tensors));
  for (int index = 0; index < own.manifest.tensors_size(); ++index) {
    const v1::Tensor& spec = own.manifest.tensors(index);
    if (spec.role() != v1::ROLE_TABLE) continue;
    ASSIGN_OR_RETURN(own.tables.emplace_back(), TakeColumns(spec, index, with_deleted, tensors));
  }
  return own;
}

// Replaces the manifest that was inferred with the one that was written, if the two agree.
absl::Status AdoptManifest(FileRecord own, bool by_id, FileRecord& record) {
  const auto key_of = [&](const v1::Tensor& spec) {
    return std::pair(by_id ? std::to_string(BurnIdOf(spec.id(), spec.name())) : spec.name(),
                     spec.slot());
  };
  std::map<std::pair<std::string, std::string>, int> unclaimed;
  for (int index = 0; index < record.manifest.tensors_size(); ++index) {
    unclaimed[key_of(record.manifest.tensors(index))] = index;
  }
  for (const v1::Tensor& spec : own.manifest.tensors()) {
    if (spec.role() == v1::ROLE_TABLE) {
      own.values.push_back({.shape = {0}});
      continue;
    }
    const auto found = unclaimed.extract(key_of(spec));
    if (found.empty() || !std::ranges::equal(record.values[found.mapped()].shape, spec.shape()) ||
        record.manifest.tensors(found.mapped()).dtype() != spec.dtype() || !spec.cuts().empty()) {
      return StateLost("its metadata \"", kManifestKey, "\" lists ", Describe(spec),
                       ", and its tensors differ; if they were edited, remove that entry");
    }
    own.values.push_back(record.values[found.mapped()]);
  }
  for (const v1::Tensor& spec : own.manifest.tensors()) {
    for (const std::string& alias : spec.aliases()) unclaimed.erase({alias, ""});
  }
  for (const FileTensor& opaque : record.attachments)
    unclaimed.emplace(std::pair(opaque.name, ""), 0);
  if (!unclaimed.empty()) {
    return StateLost("its metadata \"", kManifestKey, "\" lacks ",
                     Quoted(unclaimed.begin()->first.first),
                     "; if the tensors were edited, remove that entry");
  }
  record = std::move(own);
  return absl::OkStatus();
}

}  // namespace

void AddAttachment(FileRecord& record, const FileTensor& tensor) {
  record.attachments.push_back(tensor);
  v1::Attachment& attachment = *record.manifest.add_attachments();
  attachment.set_name(tensor.name);
  attachment.set_size(tensor.bytes());
  attachment.set_dtype(tensor.ListedType());
  attachment.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
}

absl::StatusOr<Contents> ToContents(const FileRecord& record, FileFormat format) {
  const auto& specs = record.manifest.tensors();
  Contents contents{.format = format, .structure = record.manifest.job().structure()};
  for (const auto& [key, value] : record.manifest.job().metadata()) contents.metadata[key] = value;
  contents.optimizer = format != FileFormat::kSafetensors && std::ranges::any_of(specs, IsState);
  if (contents.optimizer && !std::ranges::all_of(specs, IsState)) {
    return InvalidArgument("Burn keeps a module and its optimizer's state in separate files");
  }
  if (contents.optimizer) {
    RETURN_IF_ERROR(CheckBurnMeansTheSame(record.manifest.job().hyperparameters()));
  }
  RETURN_IF_ERROR(contents.optimizer ? AddBurnState(record, contents) : AddNamed(record, contents));
  AddAttachments(record, contents);
  RETURN_IF_ERROR(AddTables(record, contents));
  ASSIGN_OR_RETURN(contents.metadata[kManifestKey], EncodeManifest(record.manifest, contents));
  return contents;
}

absl::StatusOr<FileRecord> ToRecord(Contents contents) {
  ASSIGN_OR_RETURN(const std::optional<ScanEntries> scan, TakeScanEntries(contents.metadata));
  std::optional<FileRecord> own;
  if (const auto entry = contents.metadata.find(kManifestKey); entry != contents.metadata.end()) {
    ASSIGN_OR_RETURN(own, ReadOwnManifest(entry->second, scan && scan->since, contents.tensors));
  }
  FileRecord record;
  record.manifest.mutable_metadata()->set_format_version(kFormatVersion);
  record.manifest.mutable_metadata()->set_format(FormatName(contents.format));
  record.manifest.mutable_metadata()->set_float_type(ToProto(CommonFloatType(contents)));
  record.manifest.mutable_job()->set_structure(contents.structure);
  RETURN_IF_ERROR(contents.optimizer ? ReadBurnState(contents, record)
                                     : ReadNamed(contents, record));
  if (own && IsPublished(own->manifest)) {
    *record.manifest.mutable_checksums() = own->manifest.checksums();
    record.version = own->manifest.job().step();
  } else if (own) {
    RETURN_IF_ERROR(AdoptManifest(*std::move(own), contents.optimizer, record));
  }
  record.scan = scan;
  contents.metadata.erase(kManifestKey);
  for (const auto& [key, value] : contents.metadata) {
    (*record.manifest.mutable_job()->mutable_metadata())[key] = value;
  }
  return record;
}

}  // namespace stepwell::storage
