#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/file_pieces.h"
#include "client/cli/files.h"
#include "client/cli/progress.h"
#include "client/cpp/copy.h"
#include "client/cpp/messages.h"
#include "storage/formats/models/attachment_tensors.h"
#include "storage/formats/models/burn_ids.h"
#include "storage/formats/models/file_recorder.h"
#include "tensor/cpu_device.h"

namespace stepwell::cli {
namespace {

absl::StatusOr<storage::LoadedRecord> LoadFile(const std::filesystem::path& path, Device& device,
                                               storage::FileRecord& whole) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) return NotFound("there is no file ", Quoted(path));
  if (std::filesystem::is_directory(path, ignored)) {
    return InvalidArgument(Quoted(path), " is a folder; name the file in it, such as ",
                           "model.safetensors or model.safetensors.index.json");
  }
  // A recorder reads every format, whichever it writes.
  return storage::FileRecorder(path.parent_path(), storage::FileFormat::kSafetensors)
      .LoadWhole(path.filename(), device, whole);
}

// Only a file that Stepwell wrote says which step it is of.
bool IsExport(const stored::Manifest& manifest) { return !manifest.metadata().version().empty(); }

// Names each slot of `state` for its parameter in `module`, and adds it there.
absl::Status JoinState(const stored::Manifest& state, stored::Manifest& module) {
  if (std::ranges::any_of(module.tensors(), IsState)) {
    return InvalidArgument("the model's file has optimizer state of its own");
  }
  if (IsExport(state) && IsExport(module) && state.job().step() != module.job().step()) {
    return InvalidArgument("it is of step ", state.job().step(), ", and the model of step ",
                           module.job().step());
  }
  std::set<std::string> names;
  std::map<uint64_t, std::string> by_id;
  for (const v1::Tensor& tensor : module.tensors()) {
    names.insert(tensor.name());
    by_id.emplace(storage::BurnIdOf(tensor.id(), tensor.name()), tensor.name());
  }
  for (v1::Tensor slot : state.tensors()) {
    if (!IsState(slot)) return InvalidArgument("it holds a model, and not an optimizer's state");
    if (const auto owner = by_id.find(storage::BurnIdOf(slot.id(), slot.name()));
        owner != by_id.end()) {
      slot.set_name(owner->second);
    } else if (!names.contains(slot.name())) {
      return InvalidArgument("it has state for ", Quoted(slot.name()),
                             ", which is no parameter of ",
                             "the model; the two files must be of one run");
    }
    *module.add_tensors() = std::move(slot);
  }
  return absl::OkStatus();
}

// The model's file, and then that of its optimizer's state if there is one, as a single record.
class Files final : public ChunkSource {
 public:
  absl::Status Load(const Arguments& arguments, Device& device) {
    ASSIGN_OR_RETURN(main_, LoadFile(arguments.file, device, whole_));
    const auto& tensors = main_.manifest.tensors();
    if (!tensors.empty() && std::ranges::all_of(tensors, IsState)) {
      return InvalidArgument(Quoted(arguments.file), " holds only an optimizer's state; import ",
                             "the model's file, and give this one as --optimizer-state");
    }
    main_chunks_ = TotalChunks(main_.manifest);
    for (int index = 0; index < whole_.manifest.attachments_size(); ++index) {
      RETURN_IF_ERROR(
          Annotate(storage::CompleteAttachment(whole_.attachments[index],
                                               *whole_.manifest.mutable_attachments(index)),
                   "cannot read ", Quoted(arguments.file)));
    }
    if (arguments.state_file.empty()) return absl::OkStatus();
    storage::FileRecord refused_below;
    ASSIGN_OR_RETURN(state_, LoadFile(arguments.state_file, device, refused_below));
    return Annotate(JoinState(state_.manifest, whole_.manifest), "cannot use ",
                    Quoted(arguments.state_file));
  }

  const stored::Manifest& manifest() const { return whole_.manifest; }
  const storage::FileRecord& record() const { return whole_; }

  absl::StatusOr<BufferRef> Next() override {
    if (main_chunks_ == 0 && state_.chunks) return state_.chunks->Next();
    --main_chunks_;
    return main_.chunks->Next();
  }

  void WarnOfLosses(const Arguments& arguments) const {
    const stored::Manifest& with_state = (state_.chunks ? state_ : main_).manifest;
    const auto is_half = [](const stored::Manifest& file) {
      return file.metadata().float_type() == v1::DTYPE_F16;
    };
    if ((is_half(with_state) && std::ranges::any_of(with_state.tensors(), IsState)) ||
        (is_half(manifest()) && HasRowState(whole_.tables))) {
      WarnOfHalfState();
    }
    if (manifest().metadata().float_type() == v1::DTYPE_F64 && !IsExport(manifest())) {
      Warn("the file has float64 values, and the server holds them as float32");
    }
    const std::filesystem::path companion = CompanionOf(arguments.file);
    std::error_code ignored;
    const bool weights_only = IsExport(manifest()) && manifest().job().step() == 0;
    if (!weights_only && std::ranges::none_of(manifest().tensors(), IsState) &&
        std::filesystem::exists(companion, ignored)) {
      Warn(
          "for the parameters, the optimizer starts afresh; to bring its state, give "
          "--optimizer-state " +
          Quoted(companion));
    }
  }

 private:
  storage::LoadedRecord main_;
  storage::LoadedRecord state_;
  // The model's file, with a manifest that is ready to send.
  storage::FileRecord whole_;
  size_t main_chunks_ = 0;  // That are left.
};

}  // namespace

Output Import(const Client& client, const Arguments& arguments) {
  RETURN_IF_ERROR(CheckName("model", arguments.model));
  ASSIGN_OR_RETURN(const auto connection, Connection::Open(client.address(), arguments.connect));
  v1::ImportRequest request;
  request.set_model(arguments.model);
  request.set_request_id(RandomId());

  CpuDevice device;
  Files files;
  RETURN_IF_ERROR(files.Load(arguments, device));
  for (const v1::Tensor& tensor : files.manifest().tensors()) {
    RETURN_IF_ERROR(CheckName("tensor", tensor.name()));
    RETURN_IF_ERROR(CheckName("id", tensor.id()));
  }
  for (const v1::Attachment& attachment : files.manifest().attachments()) {
    RETURN_IF_ERROR(CheckName("tensor", attachment.name()));
  }
  Wait wait = connection->StartWait();
  bool fresh = true;
  absl::Status read;  // Only the server's failures are worth another try.
  RETURN_IF_ERROR(connection->Retry(wait, [&] {
    if (!std::exchange(fresh, false)) read = files.Load(arguments, device);
    if (!read.ok()) return absl::OkStatus();
    *request.mutable_job() = files.manifest().job();
    *request.mutable_tensors() = files.manifest().tensors();
    *request.mutable_attachments() = files.manifest().attachments();
    MoveToDevice(arguments.device, request);
    FilePieces pieces(files.record());
    Progress chunks(files, pieces, "importing", FramedBytes(files.manifest()) + pieces.row_bytes());
    const absl::Status sent = SendImport(*connection, request, chunks, chunks, wait.deadline);
    read = chunks.failure();
    return read.ok() ? sent : absl::OkStatus();
  }));
  RETURN_IF_ERROR(read);

  files.WarnOfLosses(arguments);
  const size_t slots = std::ranges::count_if(request.tensors(), IsState);
  const size_t tables = files.record().tables.size();
  const size_t weights = std::ranges::count_if(request.attachments(), storage::IsWeight);
  return absl::StrCat(
      "imported ", request.tensors_size() - slots - tables + weights, " tensors",
      tables > 0 ? absl::StrCat(" and ", tables, " tables") : "",
      slots > 0 || HasRowState(files.record().tables) ? " with optimizer state" : "", " as ",
      Quoted(arguments.model), ", at step ", request.job().step(), "\n");
}

}  // namespace stepwell::cli
