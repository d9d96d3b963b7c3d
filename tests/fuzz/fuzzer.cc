// What libFuzzer calls, and the mutator. STEPWELL_FUZZ_TARGET names the target; without it, the
// program lists them. If STEPWELL_FUZZ_SEEDS names a folder, the target's seeds are written there.

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <memory>
#include <random>

#include "tests/fuzz/targets/target.h"

extern "C" size_t LLVMFuzzerMutate(void* data, size_t size, size_t most);

namespace stepwell::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  size_t Below(size_t bound) { return random_() % bound; }

  void Mutate(Input& input, Prototype prototype) {
    if (input.empty()) input.emplace_back();
    const auto piece = input.begin() + Below(input.size());
    switch (Below(16)) {
      case 0:
        input.erase(piece);
        return;
      case 1:
        input.insert(input.begin() + Below(input.size() + 1), Piece(*piece));
        return;
      case 2:
        std::swap(*piece, input[Below(input.size())]);
        return;
      case 3:
        piece->kind = Below(Piece::kKinds);
        return;
      case 4:
        piece->flags = Below(Piece::kFlags);
        return;
      default:
        Mutate(*piece, prototype(piece->kind));
    }
  }

 private:
  void Mutate(Piece& piece, const Message* prototype) {
    const std::unique_ptr<Message> message(prototype == nullptr ? nullptr : prototype->New());
    if (message && Below(8) > 0 && message->ParseFromString(piece.bytes)) {
      Mutate(*message);
      piece.bytes = message->SerializeAsString();
    } else {
      piece.bytes = Changed(piece.bytes);
    }
  }

  // Changes one field, at any depth, and mostly one that is set.
  void Mutate(Message& message) {
    const auto& access = *message.GetReflection();
    const auto& type = *message.GetDescriptor();
    if (type.field_count() == 0) return;
    std::vector<const FieldDescriptor*> set;
    access.ListFields(message, &set);
    const FieldDescriptor* field = set.empty() || Below(4) == 0
                                       ? type.field(static_cast<int>(Below(type.field_count())))
                                       : set[Below(set.size())];
    if (Below(16) == 0) return access.ClearField(&message, field);
    int index = -1;  // Of an element to change, unless one is to be added.
    if (const int size = field->is_repeated() ? access.FieldSize(message, field) : 0; size > 0) {
      index = static_cast<int>(Below(size + 1)) - 1;
      if (index >= 0 && Below(8) == 0) {
        access.SwapElements(&message, field, index, size - 1);
        if (Below(2) == 0) access.RemoveLast(&message, field);
        return;
      }
    }
    Change(message, field, index);
  }

  void Change(Message& message, const FieldDescriptor* field, int index) {
    const auto& access = *message.GetReflection();
#define STEPWELL_CHANGE(Type, Value)                                                            \
  if (!field->is_repeated()) {                                                                  \
    return access.Set##Type(&message, field, Changed<Value>(access.Get##Type(message, field))); \
  }                                                                                             \
  if (index < 0) return access.Add##Type(&message, field, Changed<Value>({}));                  \
  return access.SetRepeated##Type(&message, field, index,                                       \
                                  Changed<Value>(access.GetRepeated##Type(message, field, index)))
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT32:
        STEPWELL_CHANGE(Int32, int32_t);
      case FieldDescriptor::CPPTYPE_INT64:
        STEPWELL_CHANGE(Int64, int64_t);
      case FieldDescriptor::CPPTYPE_UINT32:
        STEPWELL_CHANGE(UInt32, uint32_t);
      case FieldDescriptor::CPPTYPE_UINT64:
        STEPWELL_CHANGE(UInt64, uint64_t);
      case FieldDescriptor::CPPTYPE_DOUBLE:
        STEPWELL_CHANGE(Double, double);
      case FieldDescriptor::CPPTYPE_FLOAT:
        STEPWELL_CHANGE(Float, float);
      case FieldDescriptor::CPPTYPE_BOOL:
        STEPWELL_CHANGE(Bool, bool);
      case FieldDescriptor::CPPTYPE_ENUM:
        STEPWELL_CHANGE(EnumValue, int);
      case FieldDescriptor::CPPTYPE_STRING:
        STEPWELL_CHANGE(String, std::string);
      case FieldDescriptor::CPPTYPE_MESSAGE:
        if (!field->is_repeated()) return Mutate(*access.MutableMessage(&message, field));
        if (index >= 0) return Mutate(*access.MutableRepeatedMessage(&message, field, index));
        Message& added = *access.AddMessage(&message, field);
        if (access.FieldSize(message, field) > 1) {
          added.CopyFrom(access.GetRepeatedMessage(message, field, 0));
        }
        Mutate(added);
    }
#undef STEPWELL_CHANGE
  }

  template <typename Value>
  Value Changed(Value value) {
    using Limits = std::numeric_limits<Value>;
    if constexpr (std::is_same_v<Value, std::string>) {
      const size_t size = value.size();
      value.resize(size + 64);
      value.resize(LLVMFuzzerMutate(value.data(), size, value.size()));
      return value;
    } else if constexpr (std::is_same_v<Value, bool>) {
      return !value;
    } else if (Below(4) == 0) {
      LLVMFuzzerMutate(&value, sizeof(value), sizeof(value));
      return value;
    } else if constexpr (std::is_integral_v<Value>) {
      const uint64_t power = uint64_t{1} << Below(8 * sizeof(Value));
      const std::array<uint64_t, 3> bases = {1, static_cast<uint64_t>(value), power};
      return static_cast<Value>(Below(3) == 0 ? Below(8) : bases.at(Below(3)) + Below(4) - 2);
    } else {
      const std::array<Value, 12> edges = {0,
                                           1,
                                           -1,
                                           0.5,
                                           1e-30F,
                                           1e19F,
                                           value * 2,
                                           Limits::max(),
                                           Limits::denorm_min(),
                                           1e9,
                                           Limits::infinity(),
                                           Limits::quiet_NaN()};
      return edges.at(Below(edges.size()));
    }
  }

  std::mt19937 random_;
};

Target Choose() {
  const char* name = std::getenv("STEPWELL_FUZZ_TARGET");
  for (const Target& target : AllTargets()) {
    if (name == nullptr) {
      std::puts(target.name);
    } else if (std::string_view(name) == target.name) {
      return target;
    }
  }
  if (name != nullptr) std::fprintf(stderr, "there is no target %s\n", name);
  std::exit(name == nullptr ? EXIT_SUCCESS : EXIT_FAILURE);
}

const Target& Chosen() {
  static const Target target = Choose();
  return target;
}

// 0 tells libFuzzer to try again.
size_t PutIfItFits(const Input& input, char* out, size_t most) {
  const std::string bytes = Join(input);
  return bytes.size() > most ? 0 : bytes.copy(out, most);
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  spdlog::set_level(spdlog::level::off);
  const std::vector<Input> seeds = Chosen().seeds();
  const char* folder = std::getenv("STEPWELL_FUZZ_SEEDS");
  for (size_t i = 0; folder != nullptr && i < seeds.size(); ++i) {
    std::ofstream(std::filesystem::path(folder) / ("seed-" + std::to_string(i))) << Join(seeds[i]);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  Chosen().run(Split({data, size}));
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t most, unsigned seed) {
  Input input = Split({data, size});
  Mutator(seed).Mutate(input, Chosen().prototype);
  return PutIfItFits(input, data, most);
}

// The start of one input, and then the end of another.
extern "C" size_t LLVMFuzzerCustomCrossOver(const char* first, size_t first_size,
                                            const char* second, size_t second_size, char* out,
                                            size_t most, unsigned seed) {
  Mutator mutator(seed);
  Input input = Split({first, first_size});
  const Input other = Split({second, second_size});
  input.resize(mutator.Below(input.size() + 1));
  input.insert(input.end(), other.begin() + mutator.Below(other.size() + 1), other.end());
  return PutIfItFits(input, out, most);
}

}  // namespace stepwell::fuzz
