// Copying a model from one cluster to another, through this process.

#include <utility>

#include "base/status_macros.h"
#include "client/cpp/download.h"
#include "client/cpp/messages.h"
#include "proto/tensors.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {
namespace {

absl::Status Relay(Download& download, v1::ImportRequest frame, Call& call, absl::Time deadline) {
  *frame.mutable_job() = download.header().job();
  *frame.mutable_tensors() = download.header().tensors();
  const auto forward = [&](const v1::Slice& slice, Payload& data) {
    const size_t bytes = slice.count() * ElementBytes(FromProto(slice.dtype()));
    if (bytes > call.room()) {
      RETURN_IF_ERROR(call.Write(frame, deadline));
      frame.Clear();
    }
    *frame.add_slices() = slice;
    data.Read(call.Extend(bytes));
    return absl::OkStatus();
  };
  for (int tensor = 0; tensor < download.header().tensors_size(); ++tensor) {
    RETURN_IF_ERROR(download.ReadTensor(forward));
  }
  RETURN_IF_ERROR(call.WriteLast(frame, deadline));
  v1::ImportResponse response;
  RETURN_IF_ERROR(call.Read(response, deadline));
  call.AwaitEnd(deadline);
  return absl::OkStatus();
}

}  // namespace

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
  pull.set_job(true);
  v1::ImportRequest import;
  import.set_model(name);
  import.set_request_id(NewRequestId());

  Wait wait = connection_->StartWait();
  RETURN_IF_ERROR(connection_->Retry(wait, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(Download download, Download::Start(*connection_, pull, wait));
    wait.reason = "the copy to " + to.address();
    const absl::Status status =
        Relay(download, import, *to.connection_->Start("Import"), wait.deadline);
    to.connection_->NoteFailure(status);
    return status == Timeout() ? status : Annotate(status, "copying to ", to.address());
  }));

  ASSIGN_OR_RETURN(ServerStatus status, to.Status(name));
  if (status.models.empty())
    return Unavailable("the model was copied, and then its lead went down");
  return std::move(status.models.front());
}

}  // namespace client
}  // namespace stepwell
