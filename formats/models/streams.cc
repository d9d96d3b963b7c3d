#include "formats/models/streams.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/contents.h"

namespace stepwell::storage {
namespace {

// zlib passes a file that is not compressed straight through, so one path serves both.
gzFile OpenGzip(int borrowed, const char* mode) {
  const int descriptor = fcntl(borrowed, F_DUPFD_CLOEXEC, 0);
  if (descriptor < 0) return nullptr;
  gzFile opened = gzdopen(descriptor, mode);
  if (opened == nullptr) close(descriptor);
  return opened;
}

absl::Status GzipStatus(gzFile file) {
  int code = Z_OK;
  gzerror(file, &code);
  if (code == Z_OK) return absl::OkStatus();
  if (code == Z_ERRNO) return FileError(errno);
  return StateLost(code == Z_BUF_ERROR ? "the file is cut short" : "its gzip data is damaged");
}

}  // namespace

void CloseGzip::operator()(gzFile_s* file) const { gzclose(file); }

ByteStream::ByteStream(std::shared_ptr<const SharedFile> file) : file_(std::move(file)) {
  lseek(file_->descriptor(), 0, SEEK_SET);
  gzip_.reset(OpenGzip(file_->descriptor(), "rb"));
  if (!gzip_) status_ = FileError(errno);
}

bool ByteStream::compressed() const { return gzip_ && gzdirect(gzip_.get()) == 0; }

std::string_view ByteStream::Peek() {
  sgetc();
  return {gptr(), static_cast<size_t>(egptr() - gptr())};
}

ByteStream::int_type ByteStream::underflow() {
  if (!status_.ok()) return traits_type::eof();
  const int got = gzread(gzip_.get(), block_.data(), block_.size());
  if (got <= 0) status_ = GzipStatus(gzip_.get());
  if (since_progress_ > kMaxHeaderBytes) {
    status_ = StateLost("it has a string or a gap of over ", FormatBytes(kMaxHeaderBytes));
  } else if (compressed() && consumed_ > kMaxUnpackedBytes) {
    status_ = StateLost("it unpacks to over ", FormatBytes(kMaxUnpackedBytes));
  }
  if (got <= 0 || !status_.ok()) return traits_type::eof();

  consumed_ += got;
  since_progress_ += got;
  setg(block_.data(), block_.data(), block_.data() + got);
  return traits_type::to_int_type(*gptr());
}

absl::Status ByteStream::Read(std::span<std::byte> out) {
  const auto size = static_cast<std::streamsize>(out.size());
  if (sgetn(reinterpret_cast<char*>(out.data()), size) == size) return absl::OkStatus();
  RETURN_IF_ERROR(status_);
  return StateLost("the file is cut short");
}

absl::StatusOr<uint64_t> ByteStream::Skip(uint64_t bytes) {
  const auto buffered = static_cast<uint64_t>(egptr() - gptr());
  const uint64_t offset = consumed_ - buffered;
  if (offset + bytes > file_->size()) return StateLost("the file is cut short");
  if (bytes <= buffered) {
    gbump(static_cast<int>(bytes));
    return offset;
  }
  consumed_ = offset + bytes;
  setg(nullptr, nullptr, nullptr);
  if (gzseek(gzip_.get(), static_cast<z_off_t>(consumed_), SEEK_SET) < 0) return FileError(errno);
  return offset;
}

// Floats barely compress, so the quickest level loses little.
ByteSink::ByteSink(int descriptor, bool compress)
    : descriptor_(descriptor), gzip_(OpenGzip(descriptor, compress ? "wb1" : "wbT")) {}

absl::Status ByteSink::Write(std::span<const std::byte> bytes) {
  if (!gzip_) return FileError(EMFILE);
  // The disk starts now, so that the sync at the end has little to wait for. A pipe refuses this.
  constexpr uint64_t kWritebackBytes = uint64_t{16} << 20;
  if (written_ % kWritebackBytes + bytes.size() >= kWritebackBytes) {
    sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
  }
  written_ += bytes.size();
  if (bytes.empty() || gzfwrite(bytes.data(), bytes.size(), 1, gzip_.get()) == 1) {
    return absl::OkStatus();
  }
  return FileError(errno);
}

absl::Status ByteSink::Finish() {
  return gzclose(gzip_.release()) == Z_OK ? absl::OkStatus() : FileError(errno);
}

}  // namespace stepwell::storage
