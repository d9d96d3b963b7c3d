#include "server/optim/simple_optimizer.h"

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

}  // namespace stepwell::optim
