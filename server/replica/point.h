#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace stepwell::server {

// The moments between the stages of a change, at which tests of recovery crash a server.
enum class Point : uint8_t {
  kStaged,     // This server has its part of a push.
  kPrepared,   // It has folded a round and, in a cluster, logged that.
  kVoted,      // The lead has every follower's vote on a step.
  kCommitted,  // The lead has logged a step, or a follower has heard so.
  kApplied,    // This server has applied a step, and has not yet sent it.
  kCaptured,   // Every shard holds a step still, and none has been asked to write it.
  kSaved,      // A follower has written a record, or the lead knows that all have.
  kRecorded,   // The lead has committed a snapshot in its catalog.
};

// In the same order.
inline constexpr std::array<std::string_view, 8> kPointNames = {
    "staged", "prepared", "voted", "committed", "applied", "captured", "saved", "recorded"};

}  // namespace stepwell::server
