#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/catalog/catalog.h"
#include "server/commit/follower.h"
#include "server/standby/copy.h"
#include "tests/simulation/arbiter.h"
#include "tests/simulation/disk.h"

namespace stepwell::simulation {

// A disk, and the server that runs on it. The server changes roles as a real one does.
class Machine {
 public:
  struct Settings {
    server::ModelOptions models;
    server::PeerLink* link = nullptr;
    // The rest are for a server that has an arbiter.
    std::optional<server::CopyOptions> copy;
    server::Dial dial;
  };

  Machine(Fate& fate, size_t index, Settings settings, FickleArbiter& arbiter);
  ~Machine() { StopServing(); }

  size_t index() const { return index_; }
  size_t shard() const { return settings_.models.shard; }
  Disk& disk() { return *disk_; }
  FickleArbiter::Line& line() { return line_; }

  bool is_up() const { return serves() || copy_ != nullptr; }
  bool serves() const { return lead_ != nullptr || follower_ != nullptr; }
  // Each is null unless the server has that role.
  server::Catalog* lead() { return lead_.get(); }
  server::Follower* follower() { return follower_.get(); }
  server::Copy* copy() { return copy_.get(); }
  // The stored copy label. Nothing if the server is down or its disk has failed.
  std::optional<stored::CopyLabel> label();

  // Runs `work` as the server, and kills the server if `work` crashes it. A server does one thing
  // at a time, so a nested call fails with Unavailable.
  absl::Status Run(const std::function<absl::Status()>& work);

  void Kill();
  void Restart();
  // Kills it, and gives it an empty disk.
  void Wipe();
  // One turn of a copy's own thread. With `hand_over`, as for a switchover.
  void Tick(bool hand_over = false);

  absl::Duration clock_error;
  bool frozen = false;  // Its own threads do not run, and other copies cannot reach it.

 private:
  absl::Status Start();
  absl::Status Serve(std::shared_ptr<server::Context> context);
  void StopServing();
  void CheckHashes();

  Fate& fate_;
  const size_t index_;
  Settings settings_;
  server::Observer observer_;
  FickleArbiter::Line line_;
  std::optional<Disk> disk_;
  std::optional<stored::CopyLabel> kept_label_;  // The label to put back after a wipe.
  std::unique_ptr<server::Copy> copy_;
  std::unique_ptr<server::Catalog> lead_;
  std::unique_ptr<server::Follower> follower_;
  bool busy_ = false;
};

}  // namespace stepwell::simulation
