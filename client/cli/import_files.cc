#include "client/cli/import_files.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/files.h"
#include "formats/models/attachment_tensors.h"
#include "formats/models/burn_ids.h"
#include "formats/models/originals.h"

namespace stepwell::cli {
namespace {

// Only a file that Stepwell wrote says which step it is of.
bool IsExport(const stored::Manifest& manifest) { return !manifest.metadata().version().empty(); }

// Whether its optimizer's state was written to a second file.
bool IsHalfOfAPair(const stored::Manifest& manifest) { return manifest.request_id() != 0; }

// Whether the state that is found beside a module is to be taken for its own.
bool MayHaveCompanion(const LoadedFile& module) {
  const stored::Manifest& manifest = module.record.manifest;
  if (!manifest.checksums().empty()) return IsHalfOfAPair(manifest);
  // Burn does not mark its pairs, and release 0.1 did not.
  const bool weights_only = IsExport(manifest) && !manifest.job().has_hyperparameters();
  return module.contents.format != storage::FileFormat::kSafetensors && !weights_only;
}

// Empty if no second file is to be read.
absl::StatusOr<std::string> ChooseStateFile(const LoadedFile& module, const Arguments& arguments) {
  if (!arguments.state_file.empty()) return arguments.state_file;
  if (arguments.no_state_file || !MayHaveCompanion(module)) return "";
  const std::filesystem::path companion = CompanionOf(arguments.file);
  const bool piped = arguments.file == kStandardStream;
  std::error_code ignored;
  if (!piped && std::filesystem::exists(companion, ignored)) return companion.native();
  if (!IsHalfOfAPair(module.record.manifest)) return "";
  return NotFound("the optimizer's state was exported to a second file",
                  piped ? "" : ", and there is no " + Quoted(companion),
                  "; name it with --optimizer-state, or give --no-optimizer-state");
}

absl::Status CheckOneExport(const stored::Manifest& state, const stored::Manifest& module) {
  if (!IsExport(state) || !IsExport(module)) return absl::OkStatus();
  if (state.job().step() != module.job().step()) {
    return InvalidArgument("it is of step ", state.job().step(), ", and the model of step ",
                           module.job().step());
  }
  if (IsHalfOfAPair(module) && state.request_id() != module.request_id()) {
    return InvalidArgument("it is from another export than the model's file");
  }
  return absl::OkStatus();
}

// Names each slot of `state` for its parameter in `module`, and adds it there.
absl::Status JoinState(const storage::FileRecord& state, storage::FileRecord& module) {
  if (std::ranges::any_of(module.manifest.tensors(), IsState)) {
    return InvalidArgument("the model's file has optimizer state of its own");
  }
  RETURN_IF_ERROR(CheckOneExport(state.manifest, module.manifest));
  std::set<std::string> names;
  std::map<uint64_t, std::string> by_id;
  for (const v1::Tensor& tensor : module.manifest.tensors()) {
    names.insert(tensor.name());
    by_id.emplace(storage::BurnIdOf(tensor.id(), tensor.name()), tensor.name());
  }
  for (v1::Tensor slot : state.manifest.tensors()) {
    if (!IsState(slot)) return InvalidArgument("it holds a model, and not an optimizer's state");
    if (const auto owner = by_id.find(storage::BurnIdOf(slot.id(), slot.name()));
        owner != by_id.end()) {
      slot.set_name(owner->second);
    } else if (!names.contains(slot.name())) {
      return InvalidArgument("it has state for ", Quoted(slot.name()), ", which is no parameter ",
                             "of the model; the two files must be of one run");
    }
    *module.manifest.add_tensors() = std::move(slot);
  }
  module.values.insert(module.values.end(), state.values.begin(), state.values.end());
  return absl::OkStatus();
}

absl::StatusOr<bool> IsFiniteAsFloat32(storage::FileTensor tensor) {
  tensor.type = storage::ElementTypeOf(DType::kF32);
  bool finite = true;
  RETURN_IF_ERROR(tensor.WriteTo([&](std::span<const std::byte> piece) {
    const std::span floats(reinterpret_cast<const float*>(piece.data()), piece.size() / 4);
    finite = finite && std::ranges::all_of(floats, [](float each) { return std::isfinite(each); });
    return absl::OkStatus();
  }));
  return finite;
}

// A file from elsewhere has no roles. A tensor with values that are not finite, such as a mask, is
// made a buffer, unless it has optimizer state and so must be a parameter.
absl::Status MakeMasksBuffers(storage::FileRecord& record) {
  std::set<std::string> stepped;
  for (const v1::Tensor& spec : record.manifest.tensors()) {
    if (IsState(spec)) stepped.insert(spec.name());
  }
  for (int index = 0; index < record.manifest.tensors_size(); ++index) {
    v1::Tensor& spec = *record.manifest.mutable_tensors(index);
    if (spec.role() != v1::ROLE_PARAMETER || stepped.contains(spec.name())) continue;
    ASSIGN_OR_RETURN(const bool finite, IsFiniteAsFloat32(record.values[index]));
    if (!finite) spec.set_role(v1::ROLE_BUFFER);
  }
  return absl::OkStatus();
}

absl::Status PrepareToSend(storage::FileRecord& record) {
  if (!IsExport(record.manifest)) RETURN_IF_ERROR(MakeMasksBuffers(record));
  RETURN_IF_ERROR(storage::AddOriginals(record));
  for (int index = 0; index < record.manifest.attachments_size(); ++index) {
    RETURN_IF_ERROR(storage::CompleteAttachment(record.attachments[index],
                                                *record.manifest.mutable_attachments(index)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ImportFiles> LoadImportFiles(const Arguments& arguments) {
  ASSIGN_OR_RETURN(LoadedFile module, LoadFile(arguments.file, arguments.edited));
  const auto& tensors = module.record.manifest.tensors();
  if (!tensors.empty() && std::ranges::all_of(tensors, IsState)) {
    return InvalidArgument(Quoted(arguments.file), " holds only an optimizer's state; import ",
                           "the model's file, and give this one as --optimizer-state");
  }
  if (module.record.scan && module.record.scan->since) {
    return InvalidArgument(Quoted(arguments.file), " holds only the rows that changed after step ",
                           *module.record.scan->since, ", and a model cannot be made of those; ",
                           "import an export that was made without --since");
  }
  ImportFiles files;
  ASSIGN_OR_RETURN(files.state_file, ChooseStateFile(module, arguments));
  files.record = std::move(module.record);
  if (!files.state_file.empty()) {
    ASSIGN_OR_RETURN(const LoadedFile state, LoadFile(files.state_file, arguments.edited));
    const char* const remedy =
        arguments.state_file.empty() ? " (--no-optimizer-state leaves it out)" : "";
    RETURN_IF_ERROR(Annotate(JoinState(state.record, files.record), "cannot use ",
                             Quoted(files.state_file), remedy));
  }
  RETURN_IF_ERROR(Annotate(PrepareToSend(files.record), "cannot read ", Quoted(arguments.file)));
  return files;
}

}  // namespace stepwell::cli
