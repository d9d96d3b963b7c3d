#include "storage/label.h"

#include "base/random_id.h"
#include "storage/volume.h"

namespace stepwell::storage {

stored::VolumeLabel NewLabel() {
  stored::VolumeLabel label;
  label.set_format_version(kFormatVersion);
  label.set_id(RandomId());
  return label;
}

}  // namespace stepwell::storage
