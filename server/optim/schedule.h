// Learning-rate schedules. optimizer.proto has their formulas.

#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::optim {

// InvalidArgument, naming the option, if one is out of range or the schedule is past a limit.
absl::Status ValidateSchedule(const v1::Schedule& schedule);

// The factor of a valid schedule, for a model that has taken `steps`. Every CPU gives the same
// bits.
double ScheduleFactor(const v1::Schedule& schedule, uint64_t steps);

}  // namespace stepwell::optim
