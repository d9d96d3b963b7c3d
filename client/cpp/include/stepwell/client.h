// The Stepwell client. This header brings in all the others.
//
//   auto client = stepwell::Client::Connect("127.0.0.1:7450");
//   auto model = client->Open("mnist", {{"w", {784, 10}, w0}}, {.optimizer = stepwell::AdamW{}});
//   while (model->global_step() < steps) {
//     const std::vector<float> gw = Backward(model->params().at("w"));
//     if (auto reply = model->Step({{"w", gw}}); !reply.ok()) return reply.status();
//   }
//   return model->Close();
//
// The kinds of error, by code:
//
//   kInvalidArgument     InvalidArgument    The message says what is wrong, and the remedy.
//   kOutOfRange          NonFinite          A NaN, an infinity, or a gradient too large to square.
//   kNotFound            NotFound           No such model or checkpoint.
//   kAlreadyExists       AlreadyExists      The name belongs to another run, process or checkpoint.
//   kResourceExhausted   ResourceExhausted  Memory, disk or a stated limit.
//   kPermissionDenied    PermissionDenied   The token is missing, unknown, or not for this call.
//   kUnavailable         Unavailable        Connect found no server, or a scan broke off.
//   kDeadlineExceeded    Timeout            The message says who was awaited.
//   kFailedPrecondition  Fenced             The worker has opened the model again elsewhere.
//                        Diverged           If IsDiverged. A step overflowed: restore the model.
//   kAborted             RolledBack         The model is in a new generation. Open it again.
//                        FeedBroken         If IsFeedBroken. Scan the whole table.
//   kDataLoss            StateLost          The server has less than it acknowledged.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "stepwell/model.h"
#include "stepwell/modes.h"
#include "stepwell/optimizers.h"
#include "stepwell/reader.h"
#include "stepwell/rows.h"
#include "stepwell/schedules.h"
#include "stepwell/status.h"
#include "stepwell/tables.h"
#include "stepwell/tensors.h"

namespace stepwell {
inline namespace client {

class Connection;
class PublishedCopies;

enum class Transport : uint8_t {
  kAuto,  // Shared memory for steps and lookups if the server is on this host, and otherwise TCP.
  kTcp,
};

struct ConnectOptions {
  // The longest that any one call may take, waiting for other workers and for restarts included.
  absl::Duration timeout = absl::Minutes(10);
  // How long Connect waits for a server to appear, if that is less than `timeout`.
  absl::Duration connect_timeout = absl::Seconds(3);
  Transport transport = Transport::kAuto;

  // Each of these that is empty is taken from its variable, such as $STEPWELL_TOKEN_FILE.

  std::string token;
  // A file that holds the token. It is read again for each call.
  std::string token_file;
  // Turns TLS on: the PEM file of the CA that signed the servers' certificates, or "system".
  std::string ca;
  // PEM files, for a server that asks clients for a certificate.
  std::string cert;
  std::string key;
  // Lets a token travel without TLS to another host. So does $STEPWELL_INSECURE, as 1, true or yes.
  bool insecure = false;
};

struct PublishOptions {
  // Which part of the version this call brings, from 0, and how many it has. A part waits for the
  // others, and no two may have a tensor of the same name.
  uint32_t part = 0;
  uint32_t parts = 1;
  // The version's number, on which the parts must agree. Default: the next.
  std::optional<uint64_t> version;
};

struct CopyOptions {
  // The name of the copy, if it is to differ.
  std::string name;
  // Copies this checkpoint, and not the live model.
  std::string checkpoint;
  // Where the copy's tensors and tables are kept. Default: where the model's are.
  std::optional<DeviceKind> device;
};

struct DeleteOptions {
  // Deletes the model even if another process is training it.
  bool force = false;
};

struct PurgeOptions {
  // Removes all the model's checkpoints too, since they keep whatever rows they were made with.
  bool delete_checkpoints = false;
};

struct BackupOptions {
  // Counts the upload against the client's timeout. Otherwise it has no time limit.
  bool limit_upload = false;
};

// A connection to a server, or to all of a cluster.
// Thread-safe and cheap to copy; the handles that it makes may outlive it.
// Every call blocks, and rides out a server restart or a failover, for up to the timeout.
class Client {
 public:
  // `address` is HOST:PORT of any one server, or several with commas between, of which one must
  // answer. Default: $STEPWELL_ADDRESS, or 127.0.0.1:7450.
  static absl::StatusOr<Client> Connect(const std::string& address = "",
                                        const ConnectOptions& options = {});

  // Takes a seat in the model's job, and fences this worker's earlier handle. If there is no such
  // model, creates it with the values of the first worker, which in Sync waits for them all.
  // Otherwise resumes it: the values are ignored, and `params` may be empty. AlreadyExists if the
  // worker is alive in another process.
  absl::StatusOr<Model> Open(const std::string& model, const std::vector<Tensor>& params = {},
                             const OpenOptions& options = {}) const;

  // Makes `tensors` the next version of a published model, which is created if there is none, and
  // returns its number once it is durable. Readers see all of a version or none. AlreadyExists
  // unless a given version is above any that the model has had. After a Timeout the version may
  // have been made.
  //
  // The client keeps a copy of each part that it has published, and uploads only the differences
  // from that. The copy lasts until Delete, or until this client and its copies are gone.
  absl::StatusOr<uint64_t> Publish(const std::string& model,
                                   const std::vector<PublishedTensor>& tensors,
                                   const PublishOptions& options = {}) const;

  // Reads a model without taking a seat.
  absl::StatusOr<Reader> Read(const std::string& model, const ReadOptions& options = {}) const;

  // Reads and changes a model's tables without taking a seat.
  absl::StatusOr<Editor> Edit(const std::string& model) const;

  // Describes the server and one of its models, or all of them. Without a model, if no primary
  // answers within the connect timeout, this is a standby's own view.
  absl::StatusOr<ServerStatus> Status(const std::string& model = "") const;

  // Keeps the current step under a name, with optimizer state and cursors.
  absl::StatusOr<CheckpointInfo> Checkpoint(const std::string& model,
                                            const std::string& name) const;

  // Oldest first.
  absl::StatusOr<std::vector<CheckpointInfo>> Checkpoints(const std::string& model) const;

  // Returns a model to a checkpoint, after checkpointing the state that this replaces. Open
  // handles get RolledBack.
  absl::StatusOr<Restored> Restore(const std::string& model, const std::string& name) const;

  // Streams one step of a model, with tables, optimizer state and cursors, to another server or
  // cluster of any size, and describes the copy. Training goes on meanwhile. The copy appears whole
  // or not at all, and has no checkpoints.
  absl::StatusOr<ModelStatus> Copy(const std::string& model, const Client& to,
                                   const CopyOptions& options = {}) const;

  absl::Status DeleteCheckpoint(const std::string& model, const std::string& name) const;

  // Rewrites a model's snapshot and empties its log, so that neither has the values of any row that
  // was deleted before the call. Returns the checkpoints that are left, which may still have them.
  absl::StatusOr<std::vector<std::string>> Purge(const std::string& model,
                                                 const PurgeOptions& options = {}) const;

  // Removes a model and its checkpoints. AlreadyExists if another process is training it.
  absl::Status Delete(const std::string& model, const DeleteOptions& options = {}) const;

  // Has a shard's primary hand over to a standby, and waits until that serves. Workers see no
  // error. InvalidArgument if no standby is in sync.
  absl::StatusOr<Handover> Switchover(size_t shard = 0) const;

  // Backs up every model to the servers' --backup-to, and waits until the backup is whole.
  absl::StatusOr<BackupInfo> CreateBackup(const BackupOptions& options = {}) const;

  // Oldest first, with those that other servers made in the same place.
  absl::StatusOr<std::vector<BackupInfo>> ListBackups() const;

  // The address that Connect used.
  const std::string& address() const;
  // 1 for a server that is alone.
  size_t shards() const;

 private:
  explicit Client(std::shared_ptr<const Connection> connection);

  std::shared_ptr<const Connection> connection_;
  std::shared_ptr<PublishedCopies> published_;
};

}  // namespace client
}  // namespace stepwell
