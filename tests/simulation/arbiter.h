#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "server/arbiter/arbiter.h"
#include "stepwell/peer/standby.pb.h"
#include "tests/simulation/fate.h"

namespace stepwell::simulation {

// An arbiter that does every bad thing that its contract allows. A call may fail before or after it
// has had its effect, and a swap may take effect much later.
class FickleArbiter {
 public:
  // One server's connection to the arbiter.
  class Line final : public server::Arbiter {
   public:
    explicit Line(FickleArbiter& arbiter) : arbiter_(arbiter) {}

    std::string Describe(uint32_t /*shard*/) const override { return "the arbiter"; }
    absl::StatusOr<Record> Read(uint32_t shard) override;
    absl::Status Swap(uint32_t shard, const std::string& version, const std::string& text,
                      const std::string& holder) override;

    bool cut = false;
    bool is_standbys = true;  // Whether that server is a standby now.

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
