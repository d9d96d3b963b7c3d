// Which of the checkpoints that the server made by itself it removes again.

#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// The most automatic checkpoints that thinning leaves.
inline constexpr size_t kMostThinnedCheckpoints = 11;

// The names of those to remove from a model's `automatic` checkpoints, which come oldest first. The
// newest always stays.
//
// With `keep`, that many of the newest stay. Otherwise they thin out. The newest three stay, and
// the first of every two hours for four hours, the first of every eight hours for a day, and the
// newest that is a day old. Ages are counted from the newest checkpoint, so a model that stands
// still loses none. If the disk is `short_of_room`, at least two go, to make way for the newest and
// the next. The newest three still stay, and the oldest is the last of the others to go.
std::vector<std::string> SurplusAutomatic(std::span<const v1::Checkpoint> automatic,
                                          std::optional<int> keep, bool short_of_room);

// The same for the checkpoints of the states that restores have `replaced`. The newest three stay,
// and so does the one with the highest step, so that trying several checkpoints in a row cannot
// lose the run's progress.
std::vector<std::string> SurplusReplaced(std::span<const v1::Checkpoint> replaced);

}  // namespace stepwell::server
