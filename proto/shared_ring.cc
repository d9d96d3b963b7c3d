#include "proto/shared_ring.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <string>
#include <system_error>
#include <utility>

#include "absl/memory/memory.h"
#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

absl::Status CannotShare() {
  return Unavailable("cannot share memory: ", std::generic_category().message(errno));
}

std::string RandomMemoryName() {
  std::random_device random;
  return absl::StrCat("stepwell-", absl::Hex(random()), absl::Hex(random()), absl::Hex(random()),
                      absl::Hex(random()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<SharedRing>> SharedRing::Create(uint32_t slots,
                                                               uint64_t slot_bytes) {
  v1::SharedMemory offer;
  offer.set_name(RandomMemoryName());
  const int descriptor = memfd_create(offer.name().c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (descriptor < 0) return CannotShare();
  offer.set_pid(getpid());
  offer.set_descriptor_number(descriptor);
  offer.set_slots(slots);
  offer.set_slot_bytes(slot_bytes);

  auto ring = absl::WrapUnique(new SharedRing(std::move(offer), descriptor));
  if (ftruncate(descriptor, static_cast<off_t>(slots * slot_bytes)) != 0 ||
      fcntl(descriptor, F_ADD_SEALS, kSeals) != 0) {
    return CannotShare();
  }
  RETURN_IF_ERROR(ring->Map());
  return ring;
}

absl::StatusOr<std::unique_ptr<SharedRing>> SharedRing::Attach(const v1::SharedMemory& offer) {
  // On another host these numbers name some unrelated file, which must not even be opened.
  const std::string path = absl::StrCat("/proc/", offer.pid(), "/fd/", offer.descriptor_number());
  std::error_code ignored;
  if (!offer.name().starts_with("stepwell-") || offer.slots() == 0 || offer.slot_bytes() < 8 ||
      std::filesystem::read_symlink(path, ignored) != "/memfd:" + offer.name() + " (deleted)") {
    return Unavailable("the server's memory is not visible here");
  }
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return CannotShare();

  auto ring = absl::WrapUnique(new SharedRing(offer, descriptor));
  struct stat file = {};
  const int seals = fcntl(descriptor, F_GET_SEALS);
  if (seals < 0 || (seals & kSeals) != kSeals || fstat(descriptor, &file) != 0 ||
      static_cast<uint64_t>(file.st_size) / offer.slots() < offer.slot_bytes()) {
    return Unavailable("the server's memory is not what it offered");
  }
  RETURN_IF_ERROR(ring->Map());
  return ring;
}

SharedRing::SharedRing(v1::SharedMemory offer, int descriptor)
    : offer_(std::move(offer)), descriptor_(descriptor) {}

SharedRing::~SharedRing() {
  if (!memory_.empty()) munmap(memory_.data(), memory_.size());
  close(descriptor_);
}

absl::Status SharedRing::Map() {
  const size_t size = offer_.slots() * offer_.slot_bytes();
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (mapped == MAP_FAILED) return CannotShare();
  madvise(mapped, size, MADV_DONTFORK);  // A forked child would keep it alive past the stream.
  memory_ = {static_cast<std::byte*>(mapped), size};
  return absl::OkStatus();
}

std::span<std::byte> SharedRing::Slot(size_t index) const {
  return memory_.subspan(index * offer_.slot_bytes(), offer_.slot_bytes());
}

absl::StatusOr<std::span<const std::byte>> SharedRing::Find(const v1::SharedData& data) const {
  if (data.slot() >= offer_.slots() || data.size() > offer_.slot_bytes()) {
    return InvalidArgument("a frame has ", data.size(), " bytes in slot ", data.slot(),
                           ", but the shared memory has ", offer_.slots(), " slots of ",
                           offer_.slot_bytes());
  }
  return Slot(data.slot()).first(data.size());
}

v1::SharedData SharedRing::Send(size_t size) {
  v1::SharedData data;
  data.set_slot(sent_++ % offer_.slots());
  data.set_size(size);
  return data;
}

}  // namespace stepwell
