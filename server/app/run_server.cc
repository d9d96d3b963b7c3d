#include "server/app/run_server.h"

#include <spdlog/spdlog.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/app/event_loop.h"
#include "server/app/exposure.h"
#include "server/app/machine_limits.h"
#include "server/app/port_file.h"
#include "server/app/private_directory.h"
#include "server/app/process_setup.h"
#include "server/memlog/memory_log.h"
#include "server/net/descriptor_budget.h"
#include "server/net/listener.h"
#include "server/rpc/calls.h"
#include "server/rpc/grpc_link.h"
#include "server/rpc/rpc_server.h"
#include "server/telemetry/admin_pages.h"
#include "server/telemetry/http_server.h"
#include "server/telemetry/metrics.h"
#include "storage/file_system.h"
#include "storage/migrate/migrate.h"
#include "storage/rocksdb/rocks_stores.h"
#include "storage/volume/volume.h"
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
    options_.scratch_dir = config.data_dir / "scratch";
  }

  absl::Status Run() {
    RETURN_IF_ERROR(StartAdmin());
    // A migration can take minutes. A taken port should not wait for it.
    RETURN_IF_ERROR(
        ExplainListenFailure(CheckCanListen(config_.listen), config_.listen, "--listen"));
    RETURN_IF_ERROR(Annotate(OpenVolume(), "data directory " + Quoted(config_.data_dir)));
    RETURN_IF_ERROR(AssumeRole());

    // Stop even if serving failed, or the next start would take this one for a crash.
    absl::Status status = ServeUntilSignalled();
    status.Update(
        Annotate(follower_ ? follower_->Stop() : catalog_->Stop(), "cannot stop cleanly"));
    return status;
  }

 private:
  absl::Status StartAdmin() {
    const bool exposed = !config_.admin.IsLoopback();
    HttpOptions options{.cert = config_.security.cert, .key = config_.security.key};
    // Only where it counts, since a browser that is asked for a certificate asks its user.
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

  absl::Status OpenVolume() {
    const std::filesystem::path& directory = config_.data_dir;
    RETURN_IF_ERROR(files_->MakeDirectory(directory));
    ASSIGN_OR_RETURN(lock_, storage::LockDirectory(directory));
    MakeDataPrivate(directory);
    stores_ = storage::NewRocksStores({.memory_bytes = memory_.rocksdb()});
    RETURN_IF_ERROR(storage::MigrateIfNeeded(*files_, *stores_, directory));
    ASSIGN_OR_RETURN(volume_, storage::Volume::Open(*files_, *stores_, directory));
    return files_->MakeDirectory(options_.scratch_dir);
  }

  absl::Status AssumeRole() {
    // Once the volume is locked, so that a second server cannot take the first one's log.
    if (!config_.memory_log.empty()) {
      auto file = MemoryLogFile::Create(config_.memory_log, config_.memory_log_limit);
      RETURN_IF_ERROR(Annotate(file.status(), "--memory-log"));
      memory_log_.WriteTo(*std::move(file));
    }
    if (!options_.alone()) link_ = NewGrpcLink(options_, security_.PeerCredentials());
    if (options_.shard > 0) {
      ASSIGN_OR_RETURN(follower_, Follower::Start(*volume_, options_, metrics_));
    } else {
      ASSIGN_OR_RETURN(catalog_, Catalog::Start(*volume_, options_, metrics_, link_.get()));
    }
    return absl::OkStatus();
  }

  absl::Status ServeUntilSignalled() {
    if (loop_.stop_requested().HasBeenNotified()) return absl::OkStatus();
    // Its destructor drains, after the cleanup below has turned /readyz to 503.
    RpcServer rpc(follower_ ? follower_->context() : catalog_->context(), security_);
    if (follower_) {
      AddFollowerCalls(rpc.service(), *follower_, *link_);
    } else {
      AddLeadCalls(rpc.service(), *catalog_, link_.get());
    }
    RETURN_IF_ERROR(ExplainListenFailure(rpc.Listen(config_.listen), config_.listen, "--listen"));
    pages_.SetReady(
        {.overview = [this] { return follower_ ? follower_->Survey() : catalog_->Survey(); },
         .health = [this] { return volume_->health(); },
         .has_room = HasRoomForConnection});
    const absl::Cleanup withdraw = [this] { pages_.SetNotReady(); };

    RETURN_IF_ERROR(Announce({config_.listen.host, rpc.port()}));
    loop_.stop_requested().WaitForNotification();
    spdlog::info("stopping: draining calls, then taking snapshots");
    if (follower_ && !follower_->PrepareToStop()) {
      spdlog::warn("the lead took no last snapshot, so the models will go back to the one before");
    }
    return absl::OkStatus();
  }

  absl::Status Announce(const HostPort& rpc_address) const {
    spdlog::info("stepwell-server {}: data in {}, {} durability", STEPWELL_VERSION,
                 Quoted(config_.data_dir),
                 options_.durability == Durability::kJournal ? "journal" : "snapshot");
    if (!options_.alone()) spdlog::info("shard {} of {}", options_.shard, options_.shards());
    spdlog::info("SIMD target {}, threads {}, memory limit {} ({} for tensors)", SimdTargetName(),
                 options_.threads, FormatBytes(memory_.tensors + memory_.allowance),
                 FormatBytes(memory_.tensors));
    spdlog::info("ready: listening on {}, admin on http://{}", rpc_address.ToString(),
                 admin_address_.ToString());
    if (config_.port_file.empty()) return absl::OkStatus();
    return WritePortFile(config_.port_file, rpc_address, admin_address_);
  }

  const ServerConfig config_;
  const Security security_;
  const MemoryPlan memory_;
  ModelOptions options_;
  HostPort admin_address_;

  // Each of these uses those above it.
  MemoryLog memory_log_;
  Metrics metrics_;
  AdminPages pages_{metrics_};
  EventLoop loop_;
  const HeapTrimmer trimmer_{memory_};
  const std::unique_ptr<storage::FileSystem> files_ = storage::NewPosixFileSystem([] {
    spdlog::info("the data directory's file system refuses direct I/O, so large steps are slower");
  });
  storage::DirectoryLock lock_;
  std::unique_ptr<storage::RecordStores> stores_;
  std::unique_ptr<storage::Volume> volume_;
  std::unique_ptr<PeerLink> link_;      // Null if the server is alone.
  std::unique_ptr<Catalog> catalog_;    // On a lead, as is a server that is alone.
  std::unique_ptr<Follower> follower_;  // On any other shard.
};

}  // namespace

absl::Status RunServer(const ServerConfig& config) {
  RETURN_IF_ERROR(Annotate(SelectSimdTarget(config.simd), "--simd"));
  RETURN_IF_ERROR(CheckExposure(config));
  const MachineLimits machine = WithinCgroups(HardwareLimits());
  ASSIGN_OR_RETURN(const MemoryPlan memory,
                   PlanMemory(config.memory_limit.value_or(machine.memory_bytes)));
  SetUpProcess(memory);
  ASSIGN_OR_RETURN(Security security, Security::Load(config.security, config.models.cluster));
  RETURN_IF_ERROR(
      Server(config, std::move(security), memory, config.threads.value_or(machine.cpus)).Run());
  spdlog::info("stopped");
  return absl::OkStatus();
}

}  // namespace stepwell::server
