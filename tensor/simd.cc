#include "tensor/simd.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/errors.h"
#include "base/text.h"
#include "tensor/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/simd.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

namespace stepwell::HWY_NAMESPACE {
namespace {

int64_t RunningTarget() { return HWY_TARGET; }

}  // namespace
}  // namespace stepwell::HWY_NAMESPACE

#if HWY_ONCE
namespace stepwell {
namespace {

HWY_EXPORT(RunningTarget);

struct Choice {
  const char* name;
  int64_t targets;
};

constexpr std::array<Choice, 5> kChoices = {{{"avx512", HWY_AVX3},
                                             {"avx2", HWY_AVX2},
                                             {"neon", STEPWELL_NEON_TARGETS},
                                             {"scalar", STEPWELL_SCALAR_TARGETS},
                                             {"auto", HWY_TARGETS}}};

int64_t UsableTargets() {
  // Asked only once, because asking resets Highway's choice to the best target.
  static const int64_t usable = (hwy::SupportedTargets() | STEPWELL_SCALAR_TARGETS) & HWY_TARGETS;
  return usable;
}

std::string UsableNames() {
  std::string names;
  for (const Choice& choice : kChoices) {
    if ((choice.targets & UsableTargets()) == 0) continue;
    absl::StrAppend(&names, names.empty() ? "" : ", ", choice.name);
  }
  return names;
}

}  // namespace

absl::Status SelectSimdTarget(const std::string& name) {
  for (const Choice& choice : kChoices) {
    if (name != choice.name) continue;
    const int64_t targets = choice.targets & UsableTargets();
    if (targets == 0) {
      return InvalidArgument("this CPU lacks the SIMD target ", Quoted(name), "; use one of ",
                             UsableNames());
    }
    hwy::GetChosenTarget().Update(targets);
    return absl::OkStatus();
  }
  return InvalidArgument("unknown SIMD target ", Quoted(name), "; use one of ", UsableNames());
}

std::string SimdTargetName() {
  const int64_t running = HWY_DYNAMIC_DISPATCH(RunningTarget)();
  const auto is_running = [running](const Choice& c) { return (c.targets & running) != 0; };
  return std::find_if(kChoices.begin(), kChoices.end(), is_running)->name;
}

}  // namespace stepwell
#endif  // HWY_ONCE
