#pragma once

#include <cstddef>
#include <span>

#include "server/replica/replica.h"
#include "server/rounds/coordinator.h"

namespace stepwell::server {

// What a status says of a model's run: its step, its workers and their round.
void DescribeRun(const stored::ModelHeader& header, const Coordinator& coordinator,
                 v1::ModelStatus& status);

// What it says of the model's tensors, over all shards. `own` is the summary of the lead's replica.
void DescribeTensors(const Replica::Summary& own, std::span<const peer::Response> followers,
                     size_t shards, v1::ModelStatus& status);

}  // namespace stepwell::server
