#include "server/app/run_server.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/app/data_directory.h"
#include "server/app/event_loop.h"
#include "server/app/exposure.h"
#include "server/app/machine_limits.h"
#include "server/app/port_file.h"
#include "server/app/process_setup.h"
#include "server/app/shard.h"
#include "server/memlog/memory_log.h"
#include "server/net/descriptor_budget.h"
#include "server/net/listener.h"
#include "server/rpc/grpc_standby_link.h"
#include "server/rpc/rpc_server.h"
#include "server/telemetry/admin_pages.h"
#include "server/telemetry/http_server.h"
#include "server/telemetry/metrics.h"
#include "tensor/simd.h"

namespace stepwell::server {
namespace {

absl::Status ExplainListenFailure(const absl::Status& status, const HostPort& address,
                                  const char* flag) {
  if (status.ok()) return status;
  return Unavailable("cannot listen on ", address.ToString(), ": ", status.message(),
                     "; choose another address with ", flag);
}

// The life of one server, in the order that its parts start.
class Server {
 public:
  Server(const ServerConfig& config, Security security, const MemoryPlan& memory, int threads)
      : config_(config), security_(std::move(security)), memory_(memory), options_(config.models) {
    options_.tensor_memory = memory.tensors;
    options_.threads = threads;
    options_.memory_observer = &memory_log_;
    options_.describe_backups = [this](v1::GetStatusResponse& status) {
      if (const Shard* const shard = shard_) shard->DescribeBackups(status);
    };
  }

  absl::Status Run() {
    if (ArbiterOptions options = config_.arbiter; !options.url.empty()) {
      options.patience = std::max(config_.copy.lease / 5, absl::Seconds(1));
      ASSIGN_OR_RETURN(arbiter_, NewArbiter(options));
    }
    RETURN_IF_ERROR(StartAdmin());
    // A migration can take minutes. A taken port should not wait for it.
    RETURN_IF_ERROR(ExplainListenFailure(CheckCanListen(address_), address_, "--listen"));
    ASSIGN_OR_RETURN(directory_,
                     DataDirectory::Take(config_.data_dir, memory_.rocksdb(), config_.restore));
    options_.scratch_dir = directory_->scratch();
    // This comes after the directory is locked, so that a second server cannot take the first one's
    // log.
    if (!config_.memory_log.empty()) {
      auto file = MemoryLogFile::Create(config_.memory_log, config_.memory_log_limit);
      RETURN_IF_ERROR(Annotate(file.status(), "--memory-log"));
      memory_log_.WriteTo(*std::move(file));
    }
    if (!arbiter_) return RunAlone();
    while (!stopping()) RETURN_IF_ERROR(RunAsCopy());
    return absl::OkStatus();
  }

 private:
  bool stopping() const { return loop_.stop_requested().HasBeenNotified(); }

  absl::Status StartAdmin() {
    const bool exposed = !config_.admin.IsLoopback();
    HttpOptions options{.cert = config_.security.cert, .key = config_.security.key};
    // Certificates are requested only where they decide access, since a browser that is asked for a
    // certificate asks its user.
    if (exposed && security_.tokens() == nullptr) options.client_ca = config_.security.client_ca;
    const absl::StatusOr<int> port = ServeHttp(
        loop_.context(), config_.admin.host, config_.admin.port,
        [this, exposed](const HttpRequest& request) {
          return AnswerAdmin(request, pages_, security_, exposed);
        },
        options);
    if (!port.ok()) return ExplainListenFailure(port.status(), config_.admin, "--admin");
    admin_address_ = {config_.admin.host, *port};
    return absl::OkStatus();
  }

  // Runs a server that has no arbiter, and so no standby.
  absl::Status RunAlone() {
    ASSIGN_OR_RETURN(const std::unique_ptr<storage::Volume> volume, directory_->OpenVolume());
    ASSIGN_OR_RETURN(const stored::CopyLabel label, volume->ReadCopyLabel());
    if (label.term() > 0) {
      return InvalidArgument(
          "data directory ", Quoted(config_.data_dir), " is one of a shard's ",
          "copies; give --arbiter or, to run it alone for good, stop the others ",
          "and remove its file \"", storage::kCopyLabelFile, "\"");
    }
    const uint64_t series = volume->label().id() ^ static_cast<uint64_t>(directory_->Born());
    return Serve(std::make_shared<Context>(*volume, options_, metrics_), nullptr, series);
  }

  // Runs as a standby, and then as the primary if promoted. Returns when that term ends or the
  // server stops.
  absl::Status RunAsCopy() {
    ASSIGN_OR_RETURN(const std::unique_ptr<storage::Volume> volume, directory_->OpenVolume());
    CopyOptions options = config_.copy;
    options.born = directory_->Born();
    ASSIGN_OR_RETURN(const std::unique_ptr<Copy> copy,
                     Copy::Start(*volume, options_, metrics_, options, *arbiter_,
                                 DialOverGrpc(options_.shard, security_.PeerCredentials())));
    RETURN_IF_ERROR(StandBy(*copy));
    if (stopping()) return absl::OkStatus();
    if (copy->stage() == Copy::Stage::kServing) {
      ASSIGN_OR_RETURN(const stored::CopyLabel label, volume->ReadCopyLabel());
      RETURN_IF_ERROR(Serve(copy->context(), copy.get(), label.group()));
    }
    if (const absl::Status health = volume->health(); !health.ok()) {
      spdlog::info("opening the data directory again: {}", std::string(health.message()));
      // A disk that keeps failing must not keep the arbiter busy.
      loop_.stop_requested().WaitForNotificationWithTimeout(options.lease / 10);
    }
    return absl::OkStatus();
  }

  absl::Status StandBy(Copy& copy) {
    Context& context = *copy.context();
    RpcServer rpc(context, security_);
    rpc.SkipDraining();
    AddStandbyCalls(rpc.service(), copy);
    RETURN_IF_ERROR(Listen(rpc));
    copy.Advertise(config_.advertise.value_or(address_).ToString());
    pages_.SetReady({.overview = [&] { return context.Survey(); },
                     .health = [&] { return context.volume.health(); },
                     .has_room = HasRoomForConnection,
                     .in_service = [&] { return copy.in_service(); }});
    const absl::Cleanup withdraw = [this] { pages_.SetNotReady(); };
    while (true) {
      RETURN_IF_ERROR(copy.Tick());
      if (stopping() || copy.stage() != Copy::Stage::kStandby) return absl::OkStatus();
      RETURN_IF_ERROR(Announce());
      copy.Rest();
    }
  }

  // Serves until the server is to stop, or the term of `copy` is over. `copy` is null without an
  // arbiter.
  absl::Status Serve(const std::shared_ptr<Context>& context, Copy* copy, uint64_t series) {
    absl::StatusOr<std::unique_ptr<Shard>> shard =
        Shard::Start(context, security_, config_.backup, series);
    // Starting a shard commits changes, and a failed commit can end the term.
    if (copy != nullptr && copy->stage() == Copy::Stage::kEnded) return absl::OkStatus();
    RETURN_IF_ERROR(shard.status());
    shard_ = shard->get();
    // Stop even if serving failed, or the next start would take this one for a crash.
    absl::Status status = stopping() ? absl::OkStatus() : TakeCalls(**shard, *context, copy);
    shard_ = nullptr;
    // A standby that takes over has all there is, and should not wait for a last snapshot.
    if (copy == nullptr ||
        (copy->stage() == Copy::Stage::kServing && stopping() && !copy->has_standby_in_sync())) {
      status.Update(Annotate((*shard)->Stop(), "cannot stop cleanly"));
    }
    if (copy != nullptr) copy->HandOver();
    return status;
  }

  absl::Status TakeCalls(Shard& shard, Context& context, Copy* copy) {
    // Its destructor drains, after the cleanups below have run.
    RpcServer rpc(context, security_);
    shard.AddCalls(rpc.service());
    AddPrimaryCalls(rpc.service(), copy);
    RETURN_IF_ERROR(Listen(rpc));
    pages_.SetReady({.overview = [&] { return shard.Survey(); },
                     .health = [&] { return context.volume.health(); },
                     .has_room = HasRoomForConnection});
    const absl::Cleanup withdraw = [this] { pages_.SetNotReady(); };
    const absl::Cleanup prepare = [&] { shard.PrepareToStop(); };

    RETURN_IF_ERROR(Announce());
    if (copy == nullptr) loop_.stop_requested().WaitForNotification();
    while (!stopping() && copy->stage() == Copy::Stage::kServing && !copy->wants_switchover()) {
      RETURN_IF_ERROR(copy->Tick());
      copy->Rest();
    }
    if (stopping()) {
      const bool hands_over = copy != nullptr && copy->has_standby_in_sync();
      spdlog::info("stopping: draining calls, then {}",
                   hands_over ? "handing over" : "taking snapshots");
    }
    if (copy != nullptr && copy->stage() == Copy::Stage::kEnded) {
      copy->HandOver();
      rpc.SkipDraining();
    }
    return absl::OkStatus();
  }

  // A port that the system has picked is kept through changes of role.
  absl::Status Listen(RpcServer& rpc) {
    RETURN_IF_ERROR(ExplainListenFailure(rpc.Listen(address_), address_, "--listen"));
    address_.port = rpc.port();
    return absl::OkStatus();
  }

  // Logs that the server is ready, and writes the port file. Later calls do nothing.
  absl::Status Announce() {
    if (std::exchange(announced_, true)) return absl::OkStatus();
    spdlog::info("stepwell-server {}: data in {}, {} durability", STEPWELL_VERSION,
                 Quoted(config_.data_dir),
                 options_.durability == Durability::kJournal ? "journal" : "snapshot");
    if (!options_.alone()) spdlog::info("shard {} of {}", options_.shard, options_.shards());
    spdlog::info("SIMD target {}, threads {}, memory limit {} ({} for tensors)", SimdTargetName(),
                 options_.threads, FormatBytes(memory_.tensors + memory_.allowance),
                 FormatBytes(memory_.tensors));
    spdlog::info("ready: listening on {}, admin on http://{}", address_.ToString(),
                 admin_address_.ToString());
    if (config_.port_file.empty()) return absl::OkStatus();
    return WritePortFile(config_.port_file, address_, admin_address_);
  }

  const ServerConfig config_;
  const Security security_;
  const MemoryPlan memory_;
  ModelOptions options_;
  HostPort address_ = config_.listen;
  HostPort admin_address_;
  bool announced_ = false;
  std::atomic<const Shard*> shard_ = nullptr;  // While it takes calls.

  // Each of these uses those above it.
  MemoryLog memory_log_;
  Metrics metrics_;
  AdminPages pages_{metrics_};
  EventLoop loop_;
  const HeapTrimmer trimmer_{memory_};
  std::unique_ptr<Arbiter> arbiter_;  // Null without --arbiter.
  std::unique_ptr<DataDirectory> directory_;
};

}  // namespace

absl::Status RunServer(const ServerConfig& config) {
  RETURN_IF_ERROR(Annotate(SelectSimdTarget(config.simd), "--simd"));
  RETURN_IF_ERROR(CheckExposure(config));
  const MachineLimits machine = WithinCgroups(HardwareLimits());
  ASSIGN_OR_RETURN(const MemoryPlan memory,
                   PlanMemory(config.memory_limit.value_or(machine.memory_bytes)));
  SetUpProcess(memory);
  ASSIGN_OR_RETURN(Security security, Security::Load(config.security, config.models.cluster,
                                                     !config.arbiter.url.empty()));
  RETURN_IF_ERROR(
      Server(config, std::move(security), memory, config.threads.value_or(machine.cpus)).Run());
  spdlog::info("stopped");
  return absl::OkStatus();
}

}  // namespace stepwell::server
