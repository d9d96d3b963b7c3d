#include "server/job/opening.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/job/attachments.h"
#include "server/job/hyperparameters.h"
#include "server/job/table_changes.h"
#include "server/partition/adoption.h"
#include "server/replica/header_change.h"
#include "server/rounds/mode.h"

namespace stepwell::server {
namespace {

// Drops the members of groups that are not parameters or tables among `tensors`.
void KeepGroupsWithin(v1::Hyperparameters& hyperparameters, const TensorList& tensors) {
  RenameInGroups(hyperparameters, [&](const std::string& name) {
    const std::optional<uint32_t> index = tensors.Find(name);
    return index && tensors[*index].role() != v1::ROLE_BUFFER ? name : "";
  });
}

// The model's hyperparameters once `request` has opened it.
v1::Hyperparameters Merged(const v1::OpenRequest& request, const TensorList& declared,
                           v1::Hyperparameters own, const TensorList& tensors) {
  v1::Hyperparameters proposed = request.hyperparameters();
  if (request.lenient()) KeepGroupsWithin(proposed, tensors);
  if (request.remove_clip()) own.clear_clip();
  if (request.remove_schedule()) own.clear_schedule();
  return MergeHyperparameters(std::move(proposed), std::move(own), request.remove_groups(), tensors,
                              declared);
}

// The same for an imported model, whose tensors it amends.
absl::StatusOr<v1::Hyperparameters> Adopt(const v1::OpenRequest& request,
                                          const TensorList& declared, Committer& committer) {
  v1::Hyperparameters proposed = request.hyperparameters();
  if (!proposed.has_optimizer() && proposed.groups().empty()) {
    return InvalidArgument("the model was imported without an optimizer; open it with one");
  }
  Replica& replica = committer.replica();
  const Attachments& attachments = replica.header().attachments();
  stored::Uploaded adoption;
  for (const v1::Tensor& tensor : declared.values()) {
    const auto kept = std::ranges::find(attachments, tensor.name(), &v1::Attachment::name);
    if (kept == attachments.end()) {
      *adoption.add_amended() = tensor;
    } else if (!request.lenient()) {
      return InvalidArgument(Quoted(tensor.name()), " was imported as ", Quoted(kept->dtype()),
                             ", which the server only keeps; open the model without it, or ",
                             "import it as floats of 16 bits or more");
    }
  }
  RETURN_IF_ERROR(
      AddFrozenTies(request.attachments(), attachments, *replica.summary()->tensors, adoption));
  // The list includes optimizer state, so that a tensor with state cannot become a buffer.
  const auto list_with_state = [&]() -> absl::StatusOr<TensorListRef> {
    peer::Claim unused;
    ASSIGN_OR_RETURN(const Reading all, replica.Read({.optimizer_state = true}, unused));
    return all.tensors.list;
  };
  ASSIGN_OR_RETURN(const TensorListRef held, list_with_state());
  ASSIGN_OR_RETURN(const TensorListRef amended, held->Amended(adoption.amended()));
  for (const v1::Tensor& tensor : adoption.amended()) {
    const std::optional<uint32_t> index = amended->Find(tensor.name());
    if (!index) return InvalidArgument("the model has no ", Describe(tensor));
    RETURN_IF_ERROR(amended->CheckMatches(*index, tensor));
  }
  ASSIGN_OR_RETURN(proposed, FirstHyperparameters(std::move(proposed), declared));
  if (request.lenient()) KeepGroupsWithin(proposed, *amended);
  ASSIGN_OR_RETURN(const auto adaptor, OptimizerAdaptor::Create(proposed, *amended));
  RETURN_IF_ERROR(Annotate(adaptor.CheckState(*amended), "the model was imported with state"));
  RETURN_IF_ERROR(committer.CommitAmendments(adoption));
  return proposed;
}

absl::Status CheckDeclared(const TensorList& declared, bool lenient, const TensorList& tensors) {
  for (const v1::Tensor& tensor : declared.values()) {
    const std::optional<uint32_t> index = tensors.Find(tensor.name());
    if (lenient && (tensor.role() != v1::ROLE_TABLE || !index)) continue;
    if (!index) {
      return InvalidArgument("the model has no ", Describe(tensor),
                             "; open it without that and then add it, or use a new model name");
    }
    RETURN_IF_ERROR(tensors.CheckMatches(*index, tensor));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<stored::Opened> PlanOpen(const v1::OpenRequest& request, const TensorList& declared,
                                        const Coordinator& coordinator, Committer& committer) {
  const Replica& replica = committer.replica();
  if (replica.header().published()) {
    return AlreadyExists("the model is published, and not trained here; read it, or train under ",
                         "another name");
  }
  const v1::Hyperparameters& own = replica.header().hyperparameters();
  const bool adopting = !own.has_optimizer();
  if (const std::string& run = replica.header().run_id(); !adopting && request.run_id() != run) {
    const auto describe = [](const std::string& id) { return id.empty() ? "none" : Quoted(id); };
    return AlreadyExists("the model belongs to another run: its run_id is ", describe(run),
                         ", not ", describe(request.run_id()),
                         "; give its run_id to resume it, or use another name");
  }
  ASSIGN_OR_RETURN(v1::Hyperparameters hyperparameters,
                   adopting ? Adopt(request, declared, committer)
                            : Merged(request, declared, own, *replica.summary()->tensors));
  ASSIGN_OR_RETURN(
      const TableChanges changes,
      SelectTableChanges(request.table_changes(), *replica.summary(), /*opening=*/true));
  TensorListRef tensors = replica.summary()->tensors;
  if (!changes.empty()) {
    ASSIGN_OR_RETURN(tensors, tensors->Amended(changes));
  }
  RETURN_IF_ERROR(CheckDeclared(declared, request.lenient(), *tensors));

  const v1::Mode& current = coordinator.roster().mode();
  const bool keeps_mode =
      !IsSet(request.mode()) || (request.mode_is_default() && HasLeases(current));
  ASSIGN_OR_RETURN(
      stored::Opened opened,
      coordinator.PlanOpen(request.worker(), keeps_mode ? current : WithDefaults(request.mode()),
                           kMaxWorkers));
  opened.set_process(request.process());
  if (request.has_hyperparameters() || request.remove_groups() || request.remove_clip() ||
      request.remove_schedule()) {
    if (adopting) opened.set_run_id(request.run_id());
    if (!adopting) RETURN_IF_ERROR(CheckHyperparameters(hyperparameters, own, *tensors));
    *opened.mutable_hyperparameters() = std::move(hyperparameters);
  }
  RETURN_IF_ERROR(committer.CommitTableChanges(changes));
  return opened;
}

v1::OpenResponse::Opened DescribeSeat(const std::string& worker, const stored::ModelHeader& header,
                                      const Coordinator& coordinator, uint64_t volume) {
  const Roster& roster = coordinator.roster();
  const stored::Seat& seat = roster.seats().at(worker).stored;
  v1::OpenResponse::Opened opened;
  v1::Session& session = *opened.mutable_session();
  session.set_model(header.name());
  session.set_worker(worker);
  session.set_volume(volume);
  session.set_generation(header.generation());
  session.set_id(seat.session());
  opened.set_step(roster.step());
  if (seat.has_cursor()) opened.set_cursor(seat.cursor());
  *opened.mutable_hyperparameters() = header.hyperparameters();
  *opened.mutable_mode() = roster.mode();
  *opened.mutable_attachments() = seat.attachments();
  if (seat.step() > 0) *opened.mutable_outcome() = coordinator.OutcomeFor(worker);
  return opened;
}

absl::Status SeatIsTaken() {
  return AlreadyExists("another process is training the model as this worker; use another model ",
                       "name or worker name, or open it with takeover");
}

absl::Status OpenIsLate() {
  return Fenced("this worker has opened the model again since it sent this request");
}

}  // namespace stepwell::server
