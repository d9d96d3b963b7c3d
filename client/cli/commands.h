// The subcommands. Each returns what to print on standard output.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "stepwell/client.h"
#include "storage/recorder.h"

namespace stepwell::cli {

struct Arguments {
  std::string model;
  std::string checkpoint;
  std::string table;
  std::vector<int64_t> ids;
  std::optional<uint64_t> since;
  std::optional<uint64_t> generation;
  std::optional<uint64_t> shard;
  std::string destination;
  std::string new_name;
  ConnectOptions connect;
  ConnectOptions destination_connect;  // For `copy`: files that replace those of `connect`.
  std::string file;
  std::string state_file;
  std::optional<storage::Precision> precision;
  std::optional<DeviceKind> device;
  bool weights_only = false;
  bool no_state_file = false;
  bool edited = false;
  bool json = false;
  bool yes = false;
  bool force = false;
  bool delete_checkpoints = false;
  bool has_timeout = false;  // Whether the user gave --timeout.
};

using Output = absl::StatusOr<std::string>;
using Command = Output (*)(const Client&, const Arguments&);

Output ShowStatus(const Client& client, const Arguments& arguments);
Output ListCheckpoints(const Client& client, const Arguments& arguments);
Output CreateCheckpoint(const Client& client, const Arguments& arguments);
Output Restore(const Client& client, const Arguments& arguments);
Output Copy(const Client& client, const Arguments& arguments);
Output DeleteCheckpoint(const Client& client, const Arguments& arguments);
Output CreateBackup(const Client& client, const Arguments& arguments);
Output ListBackups(const Client& client, const Arguments& arguments);

// Prints each shard's line itself, so that those which were done are known if a later one fails.
Output Switchover(const Client& client, const Arguments& arguments);

// Without `yes`, these ask on the terminal before they delete a model or a checkpoint, and fail if
// there is no terminal.
Output DeleteModel(const Client& client, const Arguments& arguments);
Output Purge(const Client& client, const Arguments& arguments);

}  // namespace stepwell::cli
