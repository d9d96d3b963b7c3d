#include "server/optim/options.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string>

#include "base/errors.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::optim {
namespace {

// StrCat keeps six digits, and would report that 1 is not in [0, 1] when given 1.0000001.
std::string AllDigits(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

// Never for a NaN.
bool Holds(const Range& range, double value) { return value >= range.least && value <= range.most; }

absl::Status OutOfRange(const std::string& owner, const std::string& name, double value,
                        const Range& range) {
  return InvalidArgument(owner, ".", name, " is ", AllDigits(value), ", but must be ", range.text);
}

// The name of the field of v1::Optimizer that holds such options.
std::string KindOf(const google::protobuf::Descriptor* options) {
  const google::protobuf::Descriptor* optimizer = v1::Optimizer::descriptor();
  int index = 0;
  while (optimizer->field(index)->message_type() != options) ++index;
  return std::string(optimizer->field(index)->name());
}

}  // namespace

absl::Status CheckOptions(const char* owner, std::initializer_list<Option> options) {
  for (const auto& [name, value, range] : options) {
    if (!Holds(range, value)) return OutOfRange(owner, name, value, range);
  }
  return absl::OkStatus();
}

absl::Status CheckOptions(const google::protobuf::Message& options,
                          std::initializer_list<OptionRange> ranges) {
  const google::protobuf::Descriptor* type = options.GetDescriptor();
  for (int index = 0; index < type->field_count(); ++index) {
    const google::protobuf::FieldDescriptor* field = type->field(index);
    if (field->type() != google::protobuf::FieldDescriptor::TYPE_DOUBLE) continue;
    const std::string_view name = field->name();
    Range range = name == "beta1" || name == "beta2" || name == "beta3" ? kBelowOne : kNonNegative;
    if (const auto* own = std::ranges::find(ranges, name, &OptionRange::name);
        own != ranges.end()) {
      range = own->range;
    }
    const double value = options.GetReflection()->GetDouble(options, field);
    if (!Holds(range, value)) return OutOfRange(KindOf(type), std::string(name), value, range);
  }
  return absl::OkStatus();
}

}  // namespace stepwell::optim
