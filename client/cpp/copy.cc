// Copying a model from one cluster to another, through this process.

#include "client/cpp/copy.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/download.h"
#include "client/cpp/messages.h"
#include "client/cpp/publish.h"
#include "proto/tensors.h"
#include "stepwell/client.h"
#include "tensor/cpu_device.h"

namespace stepwell {
inline namespace client {
namespace {

// Adds an attachment's contents to `frame`, and writes each frame that fills up. The last frame is
// left for the caller to complete and write.
absl::Status WriteContentsFrames(ContentsSpan rest, v1::ImportRequest& frame, Call& call,
                                 absl::Time deadline) {
  while (!rest.bytes.empty()) {
    if (call.room() == 0) {
      RETURN_IF_ERROR(call.Write(frame, deadline));
      frame.Clear();
    }
    const size_t count = std::min(call.room(), rest.bytes.size());
    v1::Slice& slice = *frame.add_slices();
    slice.set_index(rest.index);
    slice.set_offset(rest.offset);
    slice.set_count(count);
    slice.set_dtype(v1::DTYPE_BYTES);
    std::memcpy(call.Extend(count).data(), rest.bytes.data(), count);
    rest.offset += count;
    rest.bytes = rest.bytes.subspan(count);
  }
  return absl::OkStatus();
}

// The same for the chunks of the tensors that `request` lists.
template <typename Request>
absl::Status WriteChunkFrames(const Request& request, ChunkSource& chunks, Request& frame,
                              Call& call, absl::Time deadline) {
  for (int index = 0; index < request.tensors_size(); ++index) {
    const v1::Tensor& tensor = request.tensors(index);
    for (size_t number = 0; number < ChunkCount(ElementCount(tensor)); ++number) {
      ASSIGN_OR_RETURN(const BufferRef chunk, chunks.Next());
      if (chunk->size() > call.room()) {
        RETURN_IF_ERROR(call.Write(frame, deadline));
        frame.Clear();
      }
      v1::Slice& slice = *frame.add_slices();
      slice.set_index(index);
      slice.set_offset(number * kChunkElements);
      slice.set_count(ChunkElements(ElementCount(tensor), number));
      slice.set_dtype(tensor.dtype());
      std::memcpy(call.Extend(chunk->size()).data(), chunk->bytes().data(), chunk->size());
    }
  }
  return absl::OkStatus();
}

// One attempt at publishing `download` under its own version's number, in place of `import`.
absl::Status Republish(const Connection& connection, const v1::ImportRequest& import,
                       Download& download, Wait& wait) {
  v1::PublishRequest request;
  request.set_model(import.model());
  request.set_request_id(import.request_id());
  request.set_version(download.header().version().step());
  *request.mutable_tensors() = import.tensors();
  const std::unique_ptr<Call> call = connection.Start("Publish");
  RETURN_IF_ERROR(call->Write(request, wait.deadline));
  v1::PublishRequest frame;
  RETURN_IF_ERROR(WriteChunkFrames(request, download, frame, *call, wait.deadline));
  return ConcludePublish(*call, frame, wait).status();
}

// A copy must not replace a model. The server refuses an Import that would, but it would take a
// Publish as the existing model's next version.
absl::Status CheckNameIsFree(const Client& client, const std::string& name) {
  const absl::StatusOr<ServerStatus> status = client.Status(name);
  if (!status.ok()) return absl::IsNotFound(status.status()) ? absl::OkStatus() : status.status();
  const auto unused = [](const ModelStatus& model) {
    return model.published && model.global_step == 0;
  };
  if (std::ranges::all_of(status->models, unused)) return absl::OkStatus();
  return AlreadyExists("model ", Quoted(name), " exists; delete it, or choose another name");
}

}  // namespace

absl::Status SendImport(const Connection& connection, const v1::ImportRequest& request,
                        ChunkSource& chunks, PieceStream& pieces, absl::Time deadline) {
  const std::unique_ptr<Call> call = connection.Start("Import");
  RETURN_IF_ERROR(call->Write(request, deadline));
  v1::ImportRequest frame;
  RETURN_IF_ERROR(WriteChunkFrames(request, chunks, frame, *call, deadline));
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<Piece> piece, pieces.ReadPiece());
    if (!piece) break;
    if (const auto* const rows = std::get_if<RowSpan>(&*piece)) {
      RETURN_IF_ERROR(WriteRowFrames(*rows, frame, *call, deadline));
    } else {
      RETURN_IF_ERROR(WriteContentsFrames(std::get<ContentsSpan>(*piece), frame, *call, deadline));
    }
  }
  v1::ImportResponse response;
  return Conclude(*call, frame, response, deadline);
}

void MoveToDevice(std::optional<DeviceKind> device, v1::ImportRequest& request) {
  if (!device) return;
  for (v1::Tensor& tensor : *request.mutable_tensors()) tensor.set_device(ToMessage(*device));
}

absl::StatusOr<ModelStatus> Client::Copy(const std::string& model, const Client& to,
                                         const CopyOptions& options) const {
  const std::string& name = options.name.empty() ? model : options.name;
  RETURN_IF_ERROR(CheckName("model", model));
  RETURN_IF_ERROR(CheckName("model", name));
  RETURN_IF_ERROR(CheckName("checkpoint", options.checkpoint));
  v1::PullRequest pull;
  pull.set_model(model);
  pull.set_checkpoint(options.checkpoint);
  pull.set_optimizer_state(true);
  pull.set_rows(true);
  pull.set_job(true);
  pull.mutable_contents()->set_everything(true);
  v1::ImportRequest import;
  import.set_model(name);
  import.set_request_id(RandomId());

  CpuDevice device;
  Wait wait = connection_->StartWait();
  bool name_is_free = false;  // A retry may find its own copy there.
  RETURN_IF_ERROR(connection_->Retry(wait, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto download, Download::Start(*connection_, pull, device, wait));
    *import.mutable_job() = download->header().job();
    *import.mutable_tensors() = download->header().tensors();
    *import.mutable_attachments() = download->header().attachments();
    MoveToDevice(options.device, import);
    if (download->is_published() && !name_is_free) {
      RETURN_IF_ERROR(Annotate(CheckNameIsFree(to, name), "copying to ", to.address()));
      name_is_free = true;
    }
    wait.reason = "the copy to " + to.address();
    const absl::Status status =
        download->is_published()
            ? Republish(*to.connection_, import, *download, wait)
            : SendImport(*to.connection_, import, *download, *download, wait.deadline);
    return status == Timeout() ? status : Annotate(status, "copying to ", to.address());
  }));

  ASSIGN_OR_RETURN(ServerStatus status, to.Status(name));
  if (status.models.empty())
    return Unavailable("the model was copied, and then its lead went down");
  return std::move(status.models.front());
}

}  // namespace client
}  // namespace stepwell
