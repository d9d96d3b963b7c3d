#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "server/standby/standby_link.h"
#include "tests/simulation/machine.h"

namespace stepwell::simulation {

inline constexpr absl::Duration kLease = absl::Seconds(5);

// Shipments that were held up. Calling one makes it arrive.
using LateShipments = std::vector<std::function<void()>>;

// A link from one copy to another. A shipment is delivered only at Finish, and may be lost.
std::unique_ptr<server::StandbyLink> NewCopyLink(Fate& fate, LateShipments& late, Machine& from,
                                                 Machine& to);

}  // namespace stepwell::simulation
