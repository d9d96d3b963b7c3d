// What the command line prints for programs.

#pragma once

#include <string>
#include <vector>

#include "stepwell/status.h"

namespace stepwell::cli {

std::string ServerJson(const ServerStatus& server);
std::string CheckpointJson(const std::vector<CheckpointInfo>& checkpoints);
std::string BackupJson(const std::vector<BackupInfo>& backups);

}  // namespace stepwell::cli
