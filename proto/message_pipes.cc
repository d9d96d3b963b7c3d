#include "proto/message_pipes.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <filesystem>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "base/errors.h"
#include "proto/frame_codec.h"

namespace stepwell {
namespace {

using Length = uint32_t;

// Enough for nearly every message, since its data is elsewhere.
constexpr size_t kUsualMessageBytes = 16 << 10;

uint64_t InodeOf(int descriptor) {
  struct stat info = {};
  return fstat(descriptor, &info) == 0 ? info.st_ino : 0;
}

// Returns the end of a new pipe that the server keeps, or -1. The client opens its own.
int OfferPipe(int end, v1::SharedMemory::Pipe& offer) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return -1;
  close(ends[1 - end]);
  offer.set_descriptor_number(ends[end]);
  offer.set_inode(InodeOf(ends[end]));
  return ends[end];
}

int OpenPipe(uint32_t pid, const v1::SharedMemory::Pipe& offer, int mode) {
  const std::string path = absl::StrCat("/proc/", pid, "/fd/", offer.descriptor_number());
  std::error_code ignored;
  if (std::filesystem::read_symlink(path, ignored) != absl::StrCat("pipe:[", offer.inode(), "]")) {
    return -1;
  }
  return open(path.c_str(), mode | O_CLOEXEC | O_NONBLOCK);
}

bool MayTryAgain(ssize_t result) { return result < 0 && (errno == EAGAIN || errno == EINTR); }

}  // namespace

absl::StatusOr<std::unique_ptr<MessagePipes>> MessagePipes::Create(v1::SharedMemory& offer) {
  const int in = OfferPipe(0, *offer.mutable_requests());
  auto pipes = absl::WrapUnique(new MessagePipes(in, OfferPipe(1, *offer.mutable_updates())));
  if (pipes->in_ < 0 || pipes->out_ < 0) return Unavailable("cannot make pipes");
  return pipes;
}

absl::StatusOr<std::unique_ptr<MessagePipes>> MessagePipes::Attach(const v1::SharedMemory& offer) {
  // Being a reader of its own requests, a client gets no SIGPIPE when the server dies.
  auto pipes = absl::WrapUnique(new MessagePipes(OpenPipe(offer.pid(), offer.updates(), O_RDONLY),
                                                 OpenPipe(offer.pid(), offer.requests(), O_RDWR)));
  if (InodeOf(pipes->in_) != offer.updates().inode() ||
      InodeOf(pipes->out_) != offer.requests().inode() || pipes->in_ < 0 || pipes->out_ < 0) {
    return Unavailable("the server's pipes are not visible here");
  }
  return pipes;
}

MessagePipes::~MessagePipes() {
  if (in_ >= 0) close(in_);
  if (out_ >= 0) close(out_);
}

bool MessagePipes::Await(bool to_write, const Patience& patience) const {
  // A hang-up is reported whatever is asked for.
  std::array<pollfd, 3> watched = {{{.fd = in_, .events = to_write ? int16_t{0} : int16_t{POLLIN}},
                                    {.fd = to_write ? out_ : -1, .events = POLLOUT},
                                    {.fd = patience.alert, .events = POLLIN}}};
  const auto pause = static_cast<int>(absl::ToInt64Milliseconds(patience.pause));
  do {
    if (poll(watched.data(), watched.size(), std::max(pause, 0) + 1) <= 0) continue;
    if (watched[0].revents != 0) return !to_write;
    if (watched[1].revents != 0) return true;
  } while (patience.goes_on());
  return false;
}

bool MessagePipes::Receive(size_t bytes, const Patience& patience) {
  if (end_ - next_ >= bytes) return true;
  end_ -= next_;
  std::memmove(received_.data(), received_.data() + std::exchange(next_, 0), end_);
  if (const size_t size = std::max(bytes, kUsualMessageBytes); received_.size() != size) {
    received_.resize(size);
    received_.shrink_to_fit();
  }
  while (end_ < bytes) {
    if (!Await(/*to_write=*/false, patience)) return false;
    const ssize_t got = read(in_, received_.data() + end_, received_.size() - end_);
    if (MayTryAgain(got)) continue;
    if (got <= 0) return false;
    end_ += got;
  }
  return true;
}

absl::StatusOr<std::string_view> MessagePipes::Read(const Patience& patience) {
  Length length = 0;
  const auto ended = [] { return absl::CancelledError("no message came"); };
  if (!Receive(sizeof(length), patience)) return ended();
  std::memcpy(&length, received_.data() + next_, sizeof(length));
  next_ += sizeof(length);
  if (length > kMaxMessageBytes) {
    return ResourceExhausted("a message has ", length, " bytes, and may have ", kMaxMessageBytes);
  }
  if (!Receive(length, patience)) return ended();
  return std::string_view(received_).substr(std::exchange(next_, next_ + length), length);
}

bool MessagePipes::Write(std::string_view message, const Patience& patience) {
  const auto length = static_cast<Length>(message.size());
  const std::string whole =
      std::string(reinterpret_cast<const char*>(&length), sizeof(length)).append(message);
  for (std::string_view rest = whole; !rest.empty();) {
    if (const ssize_t put = write(out_, rest.data(), rest.size()); put >= 0) {
      rest.remove_prefix(put);
    } else if (!MayTryAgain(put) || !Await(/*to_write=*/true, patience)) {
      return false;
    }
  }
  return true;
}

}  // namespace stepwell
