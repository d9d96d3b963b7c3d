#include "tests/fuzz/targets/target.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <memory>

#include "base/check.h"
#include "base/text.h"
#include "google/protobuf/text_format.h"

namespace stepwell::fuzz {
namespace {

// The kind and flags, and then the length.
constexpr size_t kPieceHeaderBytes = 3;
constexpr size_t kLongestPiece = 0xffff;
constexpr size_t kStretchedBytes = size_t{512} << 10;

}  // namespace

Input Split(std::string_view bytes) {
  Input input;
  while (bytes.size() >= kPieceHeaderBytes) {
    const auto at = [&](size_t index) { return static_cast<uint8_t>(bytes[index]); };
    const std::string_view body = bytes.substr(kPieceHeaderBytes, at(1) << 8 | at(2));
    input.push_back({static_cast<uint8_t>(at(0) % Piece::kKinds),
                     static_cast<uint8_t>(at(0) / Piece::kKinds), std::string(body)});
    bytes.remove_prefix(kPieceHeaderBytes + body.size());
  }
  return input;
}

std::string Join(const Input& input) {
  std::string bytes;
  for (const Piece& piece : input) {
    const size_t size = std::min(piece.bytes.size(), kLongestPiece);
    bytes += static_cast<char>(piece.flags * Piece::kKinds + piece.kind);
    bytes += static_cast<char>(size >> 8);
    bytes += static_cast<char>(size);
    bytes.append(piece.bytes, 0, size);
  }
  return bytes;
}

std::string Concatenate(const Input& input) {
  std::string bytes;
  for (const Piece& piece : input) {
    do {
      bytes += piece.bytes;
    } while (piece.flags == kStretched && !piece.bytes.empty() && bytes.size() < kStretchedBytes);
  }
  return bytes;
}

std::vector<Target> AllTargets() {
  std::vector<Target> all = {RequestTarget(), PeerTarget(), SharedMemoryTarget(), HttpTarget()};
  for (const auto& some : {TextTargets(), BinaryTargets()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

bool Accepted(const absl::Status& status) {
  const std::string message(status.message());
  if (absl::IsInternal(status) || absl::IsUnknown(status) || !IsPrintable(message)) {
    std::fprintf(stderr, "%s\n", status.ToString().c_str());
    CheckFailed(__FILE__, __LINE__, "an error is typed and printable");
  }
  return status.ok();
}

size_t CountDescriptors(std::string_view prefix) {
  size_t count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    if (std::filesystem::read_symlink(entry, closed).native().starts_with(prefix)) ++count;
  }
  return count;
}

Piece PieceOf(Prototype prototype, uint8_t kind, uint8_t flags, const std::string& text) {
  const std::unique_ptr<google::protobuf::Message> message(prototype(kind)->New());
  STEPWELL_CHECK(google::protobuf::TextFormat::ParseFromString(text, message.get()));
  return {kind, flags, message->SerializeAsString()};
}

}  // namespace stepwell::fuzz
