#include "server/replica/header_change.h"

#include <algorithm>
#include <map>
#include <utility>

#include "server/partition/limits.h"
#include "server/rounds/attachment_list.h"

namespace stepwell::server {
namespace {

void ApplyStep(const stored::Stepped& stepped, const TensorList& before,
               stored::ModelHeader& header) {
  ApplyChanges(*header.mutable_attachments(), stepped.attachments());
  const bool changes_values =
      !stepped.tensors().empty() || !stepped.set().empty() || !stepped.attachments().empty();
  if (!stepped.amendments().empty() || (stepped.between_steps() && changes_values)) {
    header.set_revision(header.revision() + 1);
  }
  if (stepped.amendments().empty()) return;
  std::map<std::string, std::string> names;
  for (const v1::Amendment& each : stepped.amendments()) {
    names[before[each.index()].name()] = each.remove() ? "" : each.name();
  }
  RenameInGroups(*header.mutable_hyperparameters(), [&](const std::string& name) {
    return names.contains(name) ? names[name] : name;
  });
}

void ApplyTableChanges(const stored::RowsWritten& write, stored::ModelHeader& header) {
  header.set_revision(header.revision() + 1);
  for (const v1::TableChange& change : write.changes()) {
    if (!change.drop()) continue;
    header.set_after_drop(write.step() + 1);
    RemoveFromGroups(*header.mutable_hyperparameters(), change.table());
  }
}

void NoteVersion(const stored::Published& published, stored::ModelHeader& header) {
  if (!published.tensors().empty()) header.set_revision(header.revision() + 1);
  for (const uint64_t id : published.requests()) {
    stored::Published::Request& request = *header.add_requests();
    request.set_id(id);
    request.set_version(published.version());
  }
  const int surplus = header.requests_size() - static_cast<int>(2 * kMaxWorkers);
  if (surplus > 0) header.mutable_requests()->DeleteSubrange(0, surplus);
}

// Forgets the attachments whose names tensors have taken.
void DropDisplacedAttachments(const TensorList& tensors, stored::ModelHeader& header) {
  auto& attachments = *header.mutable_attachments();
  const auto displaced = std::remove_if(
      attachments.begin(), attachments.end(),
      [&](const v1::Attachment& each) { return tensors.Find(each.name()).has_value(); });
  if (displaced == attachments.end()) return;
  attachments.erase(displaced, attachments.end());
  header.set_revision(header.revision() + 1);
}

}  // namespace

uint64_t StepAfter(const stored::LogEntry& entry, uint64_t step) {
  if (entry.has_stepped()) return entry.stepped().outcome().step();
  if (entry.has_published()) return entry.published().version();
  return entry.has_rows_written() ? entry.rows_written().step() : step;
}

void ApplyToHeader(const stored::LogEntry& entry, const TensorList& before, const TensorList& after,
                   stored::ModelHeader& header) {
  header.mutable_rounds()->set_step(StepAfter(entry, header.rounds().step()));
  if (entry.ticket() != 0) header.set_ticket(entry.ticket());
  if (entry.has_stepped()) ApplyStep(entry.stepped(), before, header);
  if (entry.has_published()) NoteVersion(entry.published(), header);
  if (!entry.rows_written().changes().empty()) ApplyTableChanges(entry.rows_written(), header);
  for (const v1::Group& group : entry.uploaded().groups()) {
    *header.mutable_hyperparameters()->add_groups() = group;
  }
  if (const stored::Opened& opened = entry.opened(); entry.has_opened()) {
    if (!opened.run_id().empty()) header.set_run_id(opened.run_id());
    if (opened.has_hyperparameters()) *header.mutable_hyperparameters() = opened.hyperparameters();
  }
  if (const stored::RolledBack& rolled_back = entry.rolled_back(); entry.has_rolled_back()) {
    header.set_generation(rolled_back.generation());
    if (rolled_back.has_reused_steps()) {
      header.set_reused_steps(rolled_back.reused_steps());
    } else if (!header.published()) {  // Whose next version is counted from it.
      header.set_reused_steps(UINT64_MAX);
    }
    if (rolled_back.has_restore_response()) {
      header.set_restore_request_id(rolled_back.restore_request_id());
      *header.mutable_restore_response() = rolled_back.restore_response();
    }
  }
  if (&before != &after) DropDisplacedAttachments(after, header);
}

void RenameInGroups(v1::Hyperparameters& hyperparameters,
                    absl::FunctionRef<std::string(const std::string&)> rename) {
  for (v1::Group& group : *hyperparameters.mutable_groups()) {
    for (const std::string& old : std::exchange(*group.mutable_params(), {})) {
      if (std::string name = rename(old); !name.empty()) group.add_params(std::move(name));
    }
  }
}

void RemoveFromGroups(v1::Hyperparameters& hyperparameters, const std::string& table) {
  RenameInGroups(hyperparameters,
                 [&](const std::string& name) { return name == table ? "" : name; });
  auto& groups = *hyperparameters.mutable_groups();
  const auto empty = [](const v1::Group& group) { return group.params().empty(); };
  groups.erase(std::remove_if(groups.begin(), groups.end(), empty), groups.end());
}

}  // namespace stepwell::server
