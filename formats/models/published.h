// The tensors of a published model, which a server holds as bits, as a file has them.

#pragma once

#include "formats/models/contents.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::storage {

inline bool IsPublished(const stored::Manifest& manifest) {
  return !manifest.tensors().empty() && manifest.tensors(0).role() == v1::ROLE_PUBLISHED;
}

// The type and shape of `spec`, which is held as bits. If it names no type of its width that files
// have, its elements are unsigned integers.
FileTensor DescribePublished(const v1::Tensor& spec);

}  // namespace stepwell::storage
