#pragma once

#include "stepwell/stored/records.pb.h"

namespace stepwell::storage {

// The label of a new volume: a random id and the current format version.
stored::VolumeLabel NewLabel();

}  // namespace stepwell::storage
