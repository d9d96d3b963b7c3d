#include "server/optim/simple_optimizer.h"

#include <algorithm>

#include "base/check.h"

namespace stepwell::optim {

Slot* State::Find(std::string_view name) {
  for (Slot& slot : slots) {
    if (slot.name == name) return &slot;
  }
  return nullptr;
}

State SimpleOptimizer::ToDevice(State state, Device& device) {
  for (Slot& slot : state.slots) {
    if (&slot.values->device() != &device) slot.values = device.Copy(*slot.values);
  }
  return state;
}

float* ChunkStep::slot(std::string_view name) const {
  const Slot* found = state.Find(name);
  STEPWELL_CHECK(found != nullptr && found->values->size() == param.size_bytes());
  return found->values->as<float>().data();
}

float ScalarOr(const Scalars* scalars, std::string_view name, double initial) {
  if (scalars == nullptr) return static_cast<float>(initial);
  const auto found = std::ranges::find(*scalars, name, &v1::Scalar::name);
  return found == scalars->end() ? static_cast<float>(initial) : found->value();
}

void SetScalar(Scalars& scalars, std::string_view name, double value) {
  const auto found = std::ranges::find(scalars, name, &v1::Scalar::name);
  v1::Scalar& scalar = found == scalars.end() ? *scalars.Add() : *found;
  scalar.set_name(std::string(name));
  scalar.set_value(static_cast<float>(value));
}

}  // namespace stepwell::optim
