#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/partition/change.h"
#include "server/partition/row_query.h"
#include "server/replica/context.h"
#include "server/replica/log_writer.h"
#include "server/replica/reading.h"
#include "server/replica/records.h"
#include "server/replica/row_readers.h"
#include "stepwell/peer/peer.pb.h"
#include "storage/volume/model_folder.h"

namespace stepwell::server {

// One server's part of one model: its partitions, its log, and at most one change that is prepared.
// A lone server, a lead, a follower and a standby all run this class. It calls no other server.
//
// It changes only by log entries, and a live change and a replay run the same code, which is why
// recovery ends on the same bits. A change goes through Prepare, is committed, and then goes
// through Apply. One with no ticket has no other participant, so logging it in Prepare commits it.
//
// One thread at a time is its writer, whose calls block. Readers run beside the writer. A step
// may be applied before it is durable, so they await the summary's receipt before they show it.
class Replica {
 public:
  // Where it stands after a change.
  struct Summary {
    v1::Version version;
    TensorListRef tensors;
    bool diverged = false;
    bool published = false;
    ModelMemory memory;
    uint64_t value_bytes = 0;
    uint64_t state_bytes = 0;             // With the values.
    std::vector<v1::TableStatus> tables;  // With their figures alone.
    // These count from the record that it was loaded from.
    uint64_t changes = 0;
    uint64_t logged_bytes = 0;
    Receipt receipt;
  };

  // What a client wants, and what it holds already.
  struct Query {
    v1::Version held;
    bool optimizer_state = false;
    bool rows = false;  // With the state. Only the writer may ask for these.
    v1::Encoding encoding;
    // If set, the other fields are ignored. Only the writer may ask for a scan.
    std::optional<v1::PullRequest::Scan> scan;
    // To be sent even if they have not changed.
    std::vector<uint32_t> tensors_again;
    std::set<std::string> attachments_again;
  };

  // When Prepare syncs the log. A step that is synced later is applied and sent meanwhile, and may
  // share its sync with others.
  enum class Syncing : uint8_t { kAtOnce, kLaterIfLarge, kLater };

  // For a model that is being created. It logs nothing until its first Capture.
  Replica(Context& context, std::shared_ptr<storage::ModelFolder> folder,
          stored::ModelHeader header);
  ~Replica();

  // Loads the state in `record`. It takes over the reservation `memory`, and reserves more if it
  // needs to. Call Replay next.
  static absl::StatusOr<std::unique_ptr<Replica>> Load(Context& context,
                                                       std::shared_ptr<storage::ModelFolder> folder,
                                                       uint64_t record,
                                                       MemoryBudget::Reservation memory);
  // Replays the log of `timeline`, and shows `on_applied` each entry that takes effect. The last
  // may be left prepared. A follower starts the log if the timeline is new to it.
  using OnApplied = absl::FunctionRef<void(const stored::LogEntry&)>;
  absl::Status Replay(uint64_t timeline, OnApplied on_applied);

  // A standby calls this any number of times before Replay. It replays the new frames in `log`,
  // which is the log of `timeline`. `on_captured` is called at each state that the primary has
  // captured, and its error ends the replay.
  using OnCaptured = absl::FunctionRef<absl::Status(const stored::Captured&)>;
  absl::Status Follow(storage::Log& log, uint64_t timeline, OnApplied on_applied,
                      OnCaptured on_captured);
  // After Follow: behaves from now on as if it had been loaded from the record whose header is
  // `snapshot`.
  void Rebase(const stored::ModelHeader& snapshot);

  // The optimizer state to reserve for a new parameter, in slots.
  static size_t SlotsPerParameter(const v1::Hyperparameters& hyperparameters);

  // For the writer.

  // Of the header's `rounds`, only the step is kept up to date.
  const stored::ModelHeader& header() const { return header_; }
  // Hands over the rounds that it was made or loaded with.
  stored::Rounds TakeRounds();
  // The latest change with a ticket that was applied.
  const stored::Decision& decision() const { return decision_; }
  size_t slots() const { return slots_; }
  // For a follower, which does not know the hyperparameters.
  void SetSlots(size_t slots) { slots_ = slots; }

  // Does all that can fail, and logs the change. It replaces any that is prepared. After a failure
  // none is, and no reader can tell that it was tried. `rows` are as for Change.
  absl::Status Prepare(stored::LogEntry entry, std::vector<BufferRef> chunks = {},
                       Syncing syncing = Syncing::kAtOnce, std::vector<RowBatch> rows = {});
  // Lets the caller ask the tables about the change that is prepared.
  const TableSet& tables() const { return tables_; }
  // Blocks while the steps that are not yet durable take more than a little memory.
  absl::Status AwaitBacklog();
  // Where the next change will be logged.
  uint64_t next_position() const { return log_position_ + 1; }
  bool IsPrepared(uint64_t ticket) const { return pending_ && pending_->entry.ticket() == ticket; }
  // Logs a decision in a frame of its own. On the lead that commits the change. A follower saves
  // that sync: it logs the decision with its next change, and the lead repeats it until then.
  absl::Status LogDecision(const stored::Decision& decision);
  // Applies the change that is prepared, and returns its entry. Fails only if `decision` does not
  // fit it.
  absl::StatusOr<stored::LogEntry> Apply(const stored::Decision& decision);
  // Forgets any change that is prepared, and gives back the memory for those that are not coming.
  void Abort();

  // Checks that the tensors could be added, and reserves their memory until Abort.
  absl::Status Reserve(const TensorList& upload);
  // Makes its dense partition's memory at least `bytes`, until Abort.
  absl::Status ReserveAtLeast(uint64_t bytes);
  // Reserves `bytes` for a version's chunks, until Abort.
  absl::Status ReserveForVersion(uint64_t bytes);
  // As the function of that name in adoption.h.
  absl::StatusOr<std::vector<uint64_t>> SurveyAdoption(const stored::Uploaded& adoption);
  // A snapshot frees the blobs that are no longer needed, so a new one counts as logged.
  void CountBlob(uint64_t bytes);

  // Holds this state still for a record. No change is prepared. `purge` is as for TableSet.
  absl::StatusOr<Image> Capture(bool purge = false);
  // Whether the latest change wrote rows that are not durable until a snapshot has them.
  bool has_unlogged_rows() const { return has_unlogged_rows_; }
  void NoteSnapshot();
  // Frees the partitions, and returns their memory. Readers then get Unavailable.
  MemoryBudget::Reservation Close();

  // For any thread.

  // Neither blocks. Survey first brings the tables' figures up to date, if it can get the locks at
  // once.
  std::shared_ptr<const Summary> summary() const ABSL_LOCKS_EXCLUDED(summary_mu_);
  std::shared_ptr<const Summary> Survey();

  // Pins what the client lacks on this shard. It fills in `claim`, with which the other shards pin
  // their parts of the same read.
  absl::StatusOr<Reading> Read(const Query& query, peer::Claim& claim);
  // If it is still at `held`, keeps that step as the base of a reader's next delta. The base that
  // the reader was sent may have gone, as in a restart.
  void KeepBase(const v1::Version& held, const v1::Encoding& encoding);
  // This shard's part of a read. Unavailable unless the replica is at the claim's state.
  absl::StatusOr<PinnedTensors> Pin(const peer::Claim& claim);
  // Looks up rows as of the latest step that is durable here. It does not wait for a change that is
  // under way.
  absl::StatusOr<RowReaders::Found> LookUp(std::span<const RowRequest> requests,
                                           RowReaders::Options options);
  // The answer to a lookup that has only this shard's ids. `generation` is the model's, which a
  // follower's replica does not know.
  absl::StatusOr<Reading> LookUp(const v1::LookupRequest& request, const RowQuery& query,
                                 uint64_t generation);

  // Empties its tables' caches, and returns whether that freed any memory.
  bool GiveUpCaches();
  // Both are null until it has a record. A snapshot truncates the log.
  std::shared_ptr<LogWriter> log_writer() const ABSL_LOCKS_EXCLUDED(summary_mu_);
  std::shared_ptr<storage::Log> log() const;

 private:
  struct Pending {
    Pending(stored::LogEntry logged, std::vector<BufferRef> chunks, size_t slots,
            std::vector<RowBatch> rows)
        : entry(std::move(logged)), change(entry, std::move(chunks), slots, std::move(rows)) {}

    stored::LogEntry entry;
    Change change;
    Receipt receipt;
  };

  absl::Status Install(const std::string& key, const storage::LoadedRecord& record);
  // Switches to `timeline`, and returns whether it was on another.
  bool Enter(uint64_t timeline);
  absl::Status OpenWriter(std::shared_ptr<storage::Log> log);
  absl::Status LogCapture();
  absl::Status PrepareInMemory(stored::LogEntry entry, std::vector<BufferRef> chunks,
                               std::vector<RowBatch> rows = {});
  absl::Status Append(const stored::LogEntry& entry, std::span<const BufferRef> chunks,
                      Syncing syncing = Syncing::kAtOnce);
  void CountFrame(const stored::LogEntry& entry, std::span<const BufferRef> chunks);
  // Runs `reserve` and, if that finds no memory, again without the tables' caches.
  absl::Status MakingRoom(absl::FunctionRef<absl::Status(DensePartition&)> reserve);
  absl::StatusOr<PinnedTensors> PinLocked(const peer::Claim& claim)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(dense_mu_);
  bool Warm(std::span<const RowRequest> requests);
  void SettleRows() ABSL_EXCLUSIVE_LOCKS_REQUIRED(rows_mu_);
  void ShowRows();
  void UpdateSummary() ABSL_EXCLUSIVE_LOCKS_REQUIRED(dense_mu_, rows_mu_);

  Context& context_;
  const std::shared_ptr<storage::ModelFolder> folder_;

  // These belong to the writer. It changes `header_` under `dense_mu_`, which readers hold to see
  // the header, except for the log's position.
  stored::ModelHeader header_;
  uint64_t recorded_position_;  // That of the record which it was loaded from.
  uint64_t log_position_;
  stored::Decision decision_;
  size_t slots_;
  std::optional<Pending> pending_;
  std::atomic<bool> has_unlogged_rows_ = false;
  std::atomic<uint64_t> changes_ = 0;
  std::atomic<uint64_t> logged_bytes_ = 0;

  absl::Mutex dense_mu_ ABSL_ACQUIRED_BEFORE(rows_mu_);
  std::optional<DensePartition> dense_ ABSL_GUARDED_BY(dense_mu_);
  std::weak_ptr<NarrowedChunks> narrowed_ ABSL_GUARDED_BY(dense_mu_);
  DeltaHistory history_ ABSL_GUARDED_BY(dense_mu_);
  Receipt receipt_ ABSL_GUARDED_BY(dense_mu_);
  bool pinned_since_prepare_ ABSL_GUARDED_BY(dense_mu_) = false;

  // The thread that holds this is the tables' writer. Lookups do not need it.
  absl::Mutex rows_mu_ ABSL_ACQUIRED_BEFORE(summary_mu_);
  TableSet tables_;
  RowReaders readers_{tables_};
  bool rows_free_ ABSL_GUARDED_BY(rows_mu_) = true;  // No prepared change needs them to stay put.

  mutable absl::Mutex summary_mu_;
  std::shared_ptr<const Summary> summary_ ABSL_GUARDED_BY(summary_mu_);
  std::shared_ptr<LogWriter> log_writer_ ABSL_GUARDED_BY(summary_mu_);
};

// Says in `claim` whether a client that asks for `encoding` takes deltas.
void AskForDeltas(const v1::Encoding& encoding, peer::Claim& claim);

}  // namespace stepwell::server
