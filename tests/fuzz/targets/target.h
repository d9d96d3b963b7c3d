// Fuzz targets. Each takes a list of pieces, so that one mutator serves them all and can change a
// message field by field.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace stepwell::fuzz {

struct Piece {
  static constexpr uint8_t kKinds = 32;
  static constexpr uint8_t kFlags = 8;

  // What these two mean is up to the target.
  uint8_t kind = 0;
  uint8_t flags = 0;
  std::string bytes;
};

using Input = std::vector<Piece>;

// Any bytes are some input, and Split undoes Join.
Input Split(std::string_view bytes);
std::string Join(const Input& input);

// With these flags, Concatenate repeats a piece a great many times, which finds deep recursion.
inline constexpr uint8_t kStretched = 7;
std::string Concatenate(const Input& input);

// The message that a piece of this kind holds, or null if it is plain bytes.
using Prototype = const google::protobuf::Message* (*)(uint8_t kind);

struct Target {
  const char* name;
  // Aborts on a fault. True if the product accepted all of the input, as it must every seed.
  bool (*run)(const Input& input);
  std::vector<Input> (*seeds)();
  Prototype prototype = [](uint8_t) -> const google::protobuf::Message* { return nullptr; };
};

std::vector<Target> AllTargets();

// For the targets.

std::vector<Target> TextTargets();
std::vector<Target> BinaryTargets();
Target DeltaTarget();
Target HttpTarget();
Target LogTarget();
Target PeerTarget();
Target RequestTarget();
Target SharedMemoryTarget();

// Whether `status` is OK. Aborts if it blames the product itself, or is not safe to print.
bool Accepted(const absl::Status& status);

// How many of this process's descriptors have a link in /proc that starts with `prefix`.
size_t CountDescriptors(std::string_view prefix);

// A piece with the message of its kind, given in protobuf's text format.
Piece PieceOf(Prototype prototype, uint8_t kind, uint8_t flags, const std::string& text);

}  // namespace stepwell::fuzz
