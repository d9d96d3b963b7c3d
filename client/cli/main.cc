// The `stepwell` command.

#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/files.h"
#include "client/cli/memlog.h"
#include "client/cli/rows.h"
#include "client/cli/tables.h"

namespace stepwell::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

struct Invocation {
  std::string address;
  double timeout_seconds = absl::ToDoubleSeconds(ConnectOptions().timeout);
  Command command = nullptr;
  Arguments arguments;
  bool inspect = false;  // In place of `command`, as is `memlog`.
  bool memlog = false;
  MemlogArguments memlog_arguments;
};

int Fail(int exit_code, const std::string& message) {
  std::cerr << "stepwell: " << Shown(message) << '\n';
  return exit_code;
}

void DeclareDevice(CLI::App& command, Arguments& arguments) {
  command
      .add_option_function<std::string>(
          "--device",
          [&arguments](const std::string& name) {
            arguments.device = name == "disk" ? DeviceKind::kDisk : DeviceKind::kCpu;
          },
          "Where the server keeps the tensors and tables (default: where they were)")
      ->check(CLI::IsMember({"cpu", "disk"}));
}

// CLI11 would take "-1" for the largest number, and "010" for 8.
CLI::Option* DeclareCount(CLI::App& command, const std::string& name,
                          std::optional<uint64_t>& count, const std::string& description) {
  const auto take = [name, &count](const std::string& text) {
    if (absl::SimpleAtoi(text, &count.emplace())) return;
    throw CLI::ValidationError(name, Quoted(text) + " is not a whole number from 0 up");
  };
  return command.add_option_function<std::string>(name, take, description);
}

void DeclareRows(CLI::App& rows, Arguments& arguments) {
  rows.add_option("TABLE", arguments.table, "The table's name")->required();
  const auto take = [&arguments](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      const std::optional<int64_t> id = ParseId(text);
      if (!id) throw CLI::ValidationError("ID", Quoted(text) + " is not a decimal int64 or uint64");
      arguments.ids.push_back(*id);
    }
  };
  rows.add_option_function<std::vector<std::string>>("ID", take, "Default: every stored row");
  rows.add_option("--checkpoint", arguments.checkpoint, "Read this, and not the live model")
      ->type_name("NAME");
  rows.add_flag("--json", arguments.json, "Print JSON");
}

void DeclareFiles(CLI::App& exporting, CLI::App& importing, CLI::App& inspecting,
                  Arguments& arguments) {
  exporting
      .add_option("FILE", arguments.file,
                  "Ends in .safetensors, .bpk, .mpk[.gz] or .json[.gz]; - for standard output")
      ->required();
  const std::map<std::string, storage::Precision> precisions = {
      {"full", storage::Precision::kFull},
      {"half", storage::Precision::kHalf},
      {"bf16", storage::Precision::kBFloat16},
      {"double", storage::Precision::kDouble}};
  exporting
      .add_option_function<std::string>(
          "--precision",
          [&arguments, precisions](const std::string& name) {
            arguments.precision = precisions.at(name);
          },
          "The type of floats (default: full; with --weights-only, each tensor's own)")
      ->check(CLI::IsMember(precisions));
  CLI::Option* weights_only =
      exporting.add_flag("--weights-only", arguments.weights_only,
                         "Leave out the optimizer, the step and the cursors");
  CLI::Option* state_file =
      exporting
          .add_option("--optimizer-state", arguments.state_file, "Put the optimizer's state here")
          ->type_name("FILE")
          ->excludes(weights_only);
  exporting.add_option("--checkpoint", arguments.checkpoint, "Export this, and not the live model")
      ->type_name("NAME");
  exporting.add_option("--table", arguments.table, "Export only this table's ids and values")
      ->type_name("NAME")
      ->check([](const std::string& name) { return name.empty() ? "name a table" : ""; })
      ->excludes(state_file);
  CLI::Option* since =
      DeclareCount(exporting, "--since", arguments.since,
                   "Export only the rows that changed, and the ids that went, after this step")
          ->type_name("STEP")
          ->excludes(state_file);
  DeclareCount(exporting, "--generation", arguments.generation,
               "The generation that was printed by the export of --since's step")
      ->type_name("N")
      ->needs(since);

  importing
      .add_option("FILE", arguments.file,
                  "In any of those formats, or a checkpoint's index; - for standard input")
      ->required();
  CLI::Option* no_state = importing.add_flag("--no-optimizer-state", arguments.no_state_file,
                                             "Read no second file, and start the optimizer afresh");
  importing
      .add_option("--optimizer-state", arguments.state_file,
                  "A file with the optimizer's state (default: NAME-optim beside a Burn file)")
      ->type_name("FILE")
      ->excludes(no_state);
  for (CLI::App* reading : {&importing, &inspecting}) {
    reading->add_flag("--edited", arguments.edited,
                      "Take an export whose values have been changed");
  }
  DeclareDevice(importing, arguments);

  inspecting.add_option("FILE", arguments.file, "Any file that import reads")->required();
  inspecting.add_flag("--json", arguments.json, "Print JSON");
}

void DeclareMemlog(CLI::App& app, Invocation& invocation) {
  MemlogArguments& arguments = invocation.memlog_arguments;
  CLI::App* memlog = app.add_subcommand("memlog", "Report on a memory log, or follow a server's");
  memlog->callback([&invocation] { invocation.memlog = true; });
  CLI::Option* follow =
      memlog->add_flag("--follow", arguments.follow, "Print the server's events as they come");
  memlog->add_option("--seconds", arguments.seconds, "Follow for this long")
      ->check(CLI::PositiveNumber)
      ->needs(follow);
  memlog
      ->add_option("FILE", arguments.file, "From --memory-log or TensorFlow; - for standard input")
      ->excludes(follow);
  memlog->add_option("--timeline", arguments.timeline, "Also write a trace that Perfetto opens")
      ->type_name("FILE")
      ->excludes(follow);
  memlog->add_flag("--json", arguments.json, "Print JSON")->excludes(follow);
  memlog->add_flag("--skip-damage", arguments.skip_damage, "Report on what can be read")
      ->excludes(follow);
}

// Makes parsing with `app` fill in `invocation`.
void Declare(CLI::App& app, Invocation& invocation) {
  app.set_version_flag("--version", "stepwell " STEPWELL_VERSION);
  app.add_option("--address", invocation.address,
                 "A server, or several with commas (default: $STEPWELL_ADDRESS, or 127.0.0.1:7450)")
      ->type_name("HOST:PORT");
  app.add_option("--timeout", invocation.timeout_seconds, "How long a command may take")
      ->type_name("SECONDS")
      ->each(
          [&invocation](const std::string& /*text*/) { invocation.arguments.has_timeout = true; })
      ->capture_default_str();
  // There is no --token, which would show in the list of processes.
  const auto add_files = [](CLI::App& owner, const std::string& start, ConnectOptions& options,
                            const std::string& whose) {
    owner.add_option(start + "token-file", options.token_file, "A file with the token" + whose)
        ->type_name("FILE");
    owner.add_option(start + "ca", options.ca, "Use TLS, and trust this CA" + whose)
        ->type_name("FILE");
    owner.add_option(start + "cert", options.cert, "A client certificate" + whose)
        ->type_name("FILE");
    owner.add_option(start + "key", options.key, "Its key")->type_name("FILE");
  };
  add_files(app, "--", invocation.arguments.connect, "");
  app.add_flag("--insecure", invocation.arguments.connect.insecure,
               "Let the token travel without TLS to another host");
  app.add_option("--token")->group("")->check(
      [](const std::string& /*token*/) { return "set STEPWELL_TOKEN, or give --token-file"; });
  app.footer(
      "The defaults are $STEPWELL_TOKEN or _TOKEN_FILE, $STEPWELL_CA, _CERT, _KEY and _INSECURE.");
  app.require_subcommand(0, 1);
  app.fallthrough();

  Arguments& arguments = invocation.arguments;
  const auto add_without_model = [&](const char* name, const char* description, Command command) {
    return app.add_subcommand(name, description)->callback([&invocation, command] {
      invocation.command = command;
    });
  };
  const auto add = [&](const char* name, const char* description, Command command) {
    CLI::App* subcommand = add_without_model(name, description, command);
    subcommand->add_option("MODEL", arguments.model, "The model's name")
        ->required(command != ShowStatus);
    return subcommand;
  };
  const auto add_json = [&](CLI::App* subcommand) {
    subcommand->add_flag("--json", arguments.json, "Print JSON");
  };
  const auto add_name = [&](CLI::App* subcommand) {
    subcommand->add_option("NAME", arguments.checkpoint, "The checkpoint's name")->required();
  };

  add_json(add("status", "Describe the server and its models, or one model", ShowStatus));
  add_json(add("checkpoints", "List a model's checkpoints, oldest first", ListCheckpoints));
  add_name(add("checkpoint", "Keep a model's current step under a name", CreateCheckpoint));
  add_name(add("restore", "Return a model to a checkpoint", Restore));
  add_name(add("delete-checkpoint", "Remove one checkpoint", DeleteCheckpoint));
  CLI::App* deleting = add("delete", "Remove a model and its checkpoints", DeleteModel);
  deleting->add_flag("-y,--yes", arguments.yes, "Do not ask first");
  deleting->add_flag("--force", arguments.force, "Even if another process is training it");

  DeclareCount(
      *add_without_model("switchover", "Hand over from a primary to its standby", Switchover),
      "--shard", arguments.shard, "Only this shard (default: each in turn)")
      ->type_name("N");
  add_without_model("backup", "Back up every model now, and wait for it", CreateBackup);
  add_json(add_without_model("backups", "List the backups, oldest first", ListBackups));

  DeclareRows(*add("rows", "Show rows of a table", ShowRows), arguments);
  CLI::App* purging = add("purge", "Take deleted rows out of a model's snapshot and log", Purge);
  purging->add_flag("--delete-checkpoints", arguments.delete_checkpoints,
                    "Remove all its checkpoints too, which keep their rows");
  purging->add_flag("-y,--yes", arguments.yes, "Do not ask first");

  CLI::App* copy = add("copy", "Copy one step of a model to another server or cluster", Copy);
  copy->add_option("--to", arguments.destination, "Any server of the destination")
      ->type_name("HOST:PORT")
      ->required();
  add_files(*copy, "--to-", arguments.destination_connect, ", if the destination's differs");
  copy->add_option("--as", arguments.new_name, "The name of the copy")->type_name("MODEL");
  copy->add_option("--checkpoint", arguments.checkpoint, "Copy this, and not the live model")
      ->type_name("NAME");
  DeclareDevice(*copy, arguments);

  CLI::App* exporting = add("export", "Write one step of a model to a file", Export);
  CLI::App* importing = add("import", "Create a model from a file", Import);
  CLI::App* inspecting = app.add_subcommand("inspect", "List the tensors in a file");
  inspecting->callback([&invocation] { invocation.inspect = true; });
  DeclareFiles(*exporting, *importing, *inspecting, arguments);
  DeclareMemlog(app, invocation);
}

Output Execute(Invocation& invocation) {
  if (invocation.inspect) return Inspect(invocation.arguments);
  const MemlogArguments& memlog = invocation.memlog_arguments;
  if (invocation.memlog && !memlog.follow) return ReportMemoryLog(memlog);
  ConnectOptions& options = invocation.arguments.connect;
  options.timeout = absl::Seconds(invocation.timeout_seconds);
  ASSIGN_OR_RETURN(const Client client, Client::Connect(invocation.address, options));
  if (invocation.memlog) return FollowMemoryLog(client.address(), options, memlog);
  return invocation.command(client, invocation.arguments);
}

int Main(int argc, char** argv) {
  CLI::App app("Inspects and manages the models on a Stepwell server.", "stepwell");
  Invocation invocation;
  Declare(app, invocation);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ParseError& error) {
    return Fail(kBadUsage, std::string(error.what()) + "; see stepwell --help");
  }
  if (invocation.command == nullptr && !invocation.memlog && !invocation.inspect) {
    return Fail(kBadUsage, "name a command; see stepwell --help");
  }

  if (const MemlogArguments& memlog = invocation.memlog_arguments;
      invocation.memlog && !memlog.follow && memlog.file.empty()) {
    return Fail(kBadUsage, "name a FILE, or give --follow");
  }
  if (!(invocation.timeout_seconds > 0)) return Fail(kBadUsage, "--timeout must be positive");

  const Output output = Execute(invocation);
  if (!output.ok()) return Fail(kFailed, std::string(output.status().message()));
  std::cout << *output << std::flush;
  return std::cout ? 0 : Fail(kFailed, "cannot write to standard output");
}

}  // namespace
}  // namespace stepwell::cli

int main(int argc, char** argv) {
  try {
    return stepwell::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "stepwell: " << error.what() << '\n';
    return stepwell::cli::kFailed;
  }
}
