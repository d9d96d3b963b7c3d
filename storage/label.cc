#include "storage/label.h"

#include <cstdint>
#include <random>

#include "storage/volume.h"

namespace stepwell::storage {

stored::VolumeLabel NewLabel() {
  std::random_device entropy;
  stored::VolumeLabel label;
  label.set_format_version(kFormatVersion);
  label.set_id(std::uniform_int_distribution<uint64_t>(1)(entropy));
  return label;
}

}  // namespace stepwell::storage
