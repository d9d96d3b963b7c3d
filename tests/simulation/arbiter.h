#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "server/arbiter/arbiter.h"
#include "stepwell/peer/standby.pb.h"
#include "tests/simulation/fate.h"

namespace stepwell::simulation {

// An arbiter that keeps its contract and no more: a call may fail before it has had any effect, or
// after, or have it much later.
class FickleArbiter {
 public:
  // The way to it from one server.
  class Line final : public server::Arbiter {
   public:
    explicit Line(FickleArbiter& arbiter) : arbiter_(arbiter) {}

    std::string Describe(uint32_t /*shard*/) const override { return "the arbiter"; }
    absl::StatusOr<Record> Read(uint32_t shard) override;
    absl::Status Swap(uint32_t shard, const std::string& version, const std::string& text,
                      const std::string& holder) override;

    bool cut = false;
    bool is_standbys = true;

   private:
    FickleArbiter& arbiter_;
  };

  explicit FickleArbiter(Fate& fate) : fate_(fate) {}

  peer::Group group(uint32_t shard);

  // Lets a swap that was held up arrive.
  void Stir();
  void DropLateSwaps() { late_.clear(); }

 private:
  struct Change {
    uint32_t shard;
    std::string version;
    std::string text;
  };

  absl::Status Apply(const Change& change);

  Fate& fate_;
  std::map<uint32_t, server::Arbiter::Record> records_;
  uint64_t versions_ = 0;
  std::vector<Change> late_;
};

}  // namespace stepwell::simulation
