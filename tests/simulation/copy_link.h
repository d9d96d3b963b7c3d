#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "server/standby/standby_link.h"
#include "tests/simulation/machine.h"

namespace stepwell::simulation {

inline constexpr absl::Duration kLease = absl::Seconds(5);

// Each makes a shipment arrive that was held up.
using LateShipments = std::vector<std::function<void()>>;

// The way from one copy to another. A shipment arrives when it is finished, if then.
std::unique_ptr<server::StandbyLink> NewCopyLink(Fate& fate, LateShipments& late, Machine& from,
                                                 Machine& to);

}  // namespace stepwell::simulation
