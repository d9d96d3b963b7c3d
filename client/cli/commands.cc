#include "client/cli/commands.h"

#include <unistd.h>

#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/json.h"
#include "client/cli/tables.h"

namespace stepwell::cli {
namespace {

absl::Status ConfirmDeletion(const Client& client, const std::string& model,
                             const std::string& what) {
  RETURN_IF_ERROR(client.Checkpoints(model).status());  // No use asking about a misspelled name.
  if (isatty(STDIN_FILENO) == 0) {
    return InvalidArgument("there is no terminal to ask on; pass --yes to delete ", what);
  }
  std::cerr << "Delete " << what << " for good? [y/N] ";
  std::string answer;
  std::getline(std::cin, answer);
  answer = absl::AsciiStrToLower(absl::StripAsciiWhitespace(answer));
  if (answer == "y" || answer == "yes") return absl::OkStatus();
  return absl::CancelledError("nothing was deleted");
}

}  // namespace

Output ShowStatus(const Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const ServerStatus server, client.Status(arguments.model));
  if (arguments.json) return ServerJson(server);
  if (!arguments.model.empty() && !server.models.empty()) {
    return ModelTable(server.models.front(), server.shards);
  }
  return ServerTable(client.address(), server);
}

Output ListCheckpoints(const Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto checkpoints, client.Checkpoints(arguments.model));
  return arguments.json ? CheckpointJson(checkpoints) : CheckpointTable(checkpoints);
}

Output CreateCheckpoint(const Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto made, client.Checkpoint(arguments.model, arguments.checkpoint));
  return absl::StrCat("saved step ", made.global_step, " of ", Quoted(arguments.model), " as ",
                      Quoted(made.name), " (", FormatBytes(made.bytes), ")\n");
}

Output Restore(const Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Restored now, client.Restore(arguments.model, arguments.checkpoint));
  return absl::StrCat("restored ", Quoted(arguments.model), " to step ", now.global_step,
                      "; the state it had is saved as ", Quoted(now.saved_as), "\n");
}

Output Copy(const Client& client, const Arguments& arguments) {
  if (arguments.destination.empty()) return InvalidArgument("--to needs an address");
  ConnectOptions options = arguments.connect;
  for (const auto file : {&ConnectOptions::token_file, &ConnectOptions::ca, &ConnectOptions::cert,
                          &ConnectOptions::key}) {
    const std::string& own = arguments.destination_connect.*file;
    if (!own.empty()) options.*file = own;
  }
  ASSIGN_OR_RETURN(const Client to, Client::Connect(arguments.destination, options));
  ASSIGN_OR_RETURN(const ModelStatus copy, client.Copy(arguments.model, to,
                                                       {.name = arguments.new_name,
                                                        .checkpoint = arguments.checkpoint,
                                                        .device = arguments.device}));
  const size_t shards = copy.shard_bytes.size();
  return absl::StrCat("copied step ", copy.global_step, " of ", Quoted(arguments.model), " to ",
                      Quoted(copy.name), " at ", to.address(),
                      shards > 0 ? absl::StrCat(", on ", shards, " shards") : "", "\n");
}

Output DeleteCheckpoint(const Client& client, const Arguments& arguments) {
  RETURN_IF_ERROR(client.DeleteCheckpoint(arguments.model, arguments.checkpoint));
  return absl::StrCat("deleted checkpoint ", Quoted(arguments.checkpoint), " of ",
                      Quoted(arguments.model), "\n");
}

Output CreateBackup(const Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const BackupInfo made,
                   client.CreateBackup({.limit_upload = arguments.has_timeout}));
  // A script that goes on to remove the servers must not take this for a whole backup.
  if (!made.problem.empty()) {
    return StateLost("backup ", Quoted(made.name), " was made, but: ", made.problem);
  }
  return absl::StrCat("backed up ", made.models.size(),
                      made.models.size() == 1 ? " model" : " models", " as ", Quoted(made.name),
                      " (", FormatBytes(made.bytes), ", of which ",
                      FormatBytes(made.uploaded_bytes), " was new)\n");
}

Output ListBackups(const Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto backups, client.ListBackups());
  return arguments.json ? BackupJson(backups) : BackupTable(backups);
}

Output Switchover(const Client& client, const Arguments& arguments) {
  const size_t first = arguments.shard.value_or(0);
  const size_t count = arguments.shard ? 1 : client.shards();
  for (size_t shard = first; shard - first < count; ++shard) {
    const std::string which = client.shards() > 1 ? absl::StrCat("shard ", shard, ": ") : "";
    const absl::StatusOr<Handover> done = client.Switchover(shard);
    if (!done.ok()) return which.empty() ? done.status() : Annotate(done.status(), "shard ", shard);
    if (done->to == done->from) {
      return Unavailable(which, "no standby took over, and ", done->to, " is the primary again");
    }
    std::cout << which << Shown(done->to) << " took over from " << Shown(done->from) << ", in term "
              << done->term << '\n'
              << std::flush;
  }
  return "";
}

Output DeleteModel(const Client& client, const Arguments& arguments) {
  if (!arguments.yes) {
    RETURN_IF_ERROR(ConfirmDeletion(client, arguments.model,
                                    "model " + Quoted(arguments.model) + " and its checkpoints"));
  }
  RETURN_IF_ERROR(client.Delete(arguments.model, {.force = arguments.force}));
  return absl::StrCat("deleted model ", Quoted(arguments.model), "\n");
}

Output Purge(const Client& client, const Arguments& arguments) {
  if (arguments.delete_checkpoints && !arguments.yes) {
    RETURN_IF_ERROR(ConfirmDeletion(client, arguments.model,
                                    "all the checkpoints of model " + Quoted(arguments.model)));
  }
  ASSIGN_OR_RETURN(
      const std::vector<std::string> left,
      client.Purge(arguments.model, {.delete_checkpoints = arguments.delete_checkpoints}));
  const std::string done = "purged the deleted rows of " + Quoted(arguments.model);
  if (left.empty()) return done + "; it has no checkpoints\n";
  const auto quote = [](std::string* text, const std::string& name) { *text += Quoted(name); };
  return absl::StrCat(done, ", but these checkpoints may still have them: ",
                      absl::StrJoin(left, ", ", quote), "; --delete-checkpoints removes those\n");
}

}  // namespace stepwell::cli
