#pragma once

#include "stepwell/v1/tensor.pb.h"

namespace stepwell::server {

// Replaces those of `list` that `changes` name, and adds the others. Of one that is removed, a
// model's list keeps the name, so that clients hear of it, and a worker's keeps nothing.
void ApplyChanges(google::protobuf::RepeatedPtrField<v1::Attachment>& list,
                  const google::protobuf::RepeatedPtrField<v1::Attachment>& changes);

}  // namespace stepwell::server
