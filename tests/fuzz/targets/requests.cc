// Plays a script against the handlers of a server that is alone, on one thread. Besides not
// crashing, the server must keep to these:
//   - A call that it refuses, or that only reads, changes no model.
//   - After a power cut, it recovers every model, bit for bit.

#include "tests/fuzz/targets/requests.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <memory>

#include "base/check.h"
#include "proto/tensors.h"
#include "server/rpc/calls.h"
#include "tests/fuzz/targets/small_disk.h"

namespace stepwell::fuzz {
namespace {

template <typename Element>
uint64_t HashOf(std::span<Element> elements) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(elements.data()), elements.size_bytes()});
}

// Of a model's step, job, attachments, values, optimizer state and rows, which come in no set
// order.
uint64_t HashOf(server::Reading& reading) {
  std::string header = reading.header.job().SerializeAsString();
  const auto add_contents = [&](std::span<const std::byte> bytes, const BufferRef& /*owner*/) {
    header.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return absl::OkStatus();
  };
  for (const v1::Attachment& attachment : reading.header.attachments()) {
    header += attachment.SerializeAsString();
    if (!HasFramedContents(attachment)) continue;
    STEPWELL_CHECK(reading.contents && reading.contents->Read(attachment, add_contents).ok());
  }
  uint64_t hash = 0;
  for (const v1::Tensor& tensor : reading.tensors.list->all()) {
    header += tensor.SerializeAsString();
    for (size_t chunk = 0; chunk < ChunkCount(ElementCount(tensor)); ++chunk) {
      hash = hash * 31 + HashOf(reading.tensors.chunks->Next().value()->bytes());
    }
  }
  while (const BufferRef buffer = reading.tensors.chunks->NextRows().value()) {
    const server::RowBatch rows = server::RowBatch::Parse(buffer).value();
    for (size_t row = 0; row < rows.size(); ++row) {
      hash += (HashOf(rows.ids().subspan(row, 1)) | 1) *
              (HashOf(rows.row(row)) + rows.steps()[row] + rows.shape().table);
    }
  }
  return hash + HashOf(std::span(header));
}

class Player {
 public:
  explicit Player(const Input& script) : rest_(script) {
    options_.tensor_memory = uint64_t{32} << 20;
    options_.scratch_dir = std::filesystem::temp_directory_path();
    options_.idle_after = absl::ZeroDuration();
    options_.clock = [this] { return now_; };
    options_.manual = true;
    Start();
  }

  // Whether every call succeeded, or was left waiting.
  bool Play() {
    while (!rest_.empty()) PlayNext();
    Crash();
    return accepted_;
  }

 private:
  using Hashes = std::map<std::string, uint64_t>;

  void Start() {
    service_.reset();
    catalog_.reset();
    disk_.CutPower();
    auto context = std::make_shared<server::Context>(disk_.volume(), options_, observer_);
    catalog_ = server::Catalog::Start(std::move(context), /*link=*/nullptr).value();
    service_ = std::make_unique<server::Service>(catalog_->context(), nullptr);
    server::AddLeadCalls(*service_, *catalog_, nullptr);
  }

  void Crash() {
    Start();
    STEPWELL_CHECK(HashModels() == hashes_);
  }

  std::vector<std::shared_ptr<server::Model>> Models() const {
    std::vector<std::shared_ptr<server::Model>> models;
    const v1::GetStatusResponse status = catalog_->Status();
    for (const auto& model : status.models())
      models.push_back(catalog_->Find(model.name()).value());
    return models;
  }

  Hashes HashModels() {
    v1::PullRequest everything;
    everything.set_rows(true);
    everything.set_job(true);
    everything.mutable_contents()->set_everything(true);
    server::Waiter waiter([](const std::string& reason) { return absl::InternalError(reason); });
    Hashes hashes;
    for (const auto& model : Models()) {
      // A part that is refused, or that waits, leaves a model which readers do not see yet.
      const v1::ModelStatus status = catalog_->Status(model->name()).models(0);
      if (status.published() && status.step() == 0) continue;
      server::Reading reading = model->job().value()->Pull(everything, waiter).value();
      const auto tensors = reading.tensors.list->values();
      repairer_.NoteModel(model->name(), reading.header.version().generation(),
                          {tensors.begin(), tensors.end()});
      hashes[model->name()] = HashOf(reading);
    }
    return hashes;
  }

  const Piece& Take() {
    const Piece& piece = rest_.front();
    rest_ = rest_.subspan(1);
    return piece;
  }

  void PlayNext() {
    const Piece& piece = Take();
    if (MethodOf(piece.kind) != nullptr) return Call(piece);
    if (piece.kind == kTimePasses) {
      now_ += absl::Seconds(piece.bytes.size());
      catalog_->Tend();
      hashes_ = HashModels();
    } else if (piece.kind == kSnapshot) {
      for (const auto& model : Models()) STEPWELL_CHECK(model->Snapshot().ok());
    } else if (piece.kind == kUnload) {
      for (const auto& model : Models()) model->UnloadIfIdle();
    } else if (piece.kind == kCrash && depth_ == 0) {
      Crash();
    }
  }

  static bool Interrupts(const Piece& piece) {
    return (piece.flags & (kDuring | kMore)) == kDuring;
  }

  bool StreamGoesOn() const {
    const auto next = std::ranges::find_if_not(rest_, Interrupts);
    return next != rest_.end() && (next->flags & kMore) != 0;
  }

  // Does what another thread could, as no lock is held while a call reads, writes or reports.
  void Interrupt() {
    constexpr int kDeepest = 4;
    while (!rest_.empty() && Interrupts(rest_[0]) && depth_ < kDeepest) {
      hashes_ = HashModels();
      PlayNext();
    }
  }

  // Looks at an answer, and returns false if it says that the call is waiting.
  bool Hear(uint8_t kind, const grpc::ByteBuffer& frame, bool& changing) {
    if (kind == kOpen) {
      v1::OpenResponse response;
      STEPWELL_CHECK(FrameDecoder().Decode(frame, response).ok());
      if (response.has_opened()) repairer_.NoteSession(response.opened().session());
      return !response.has_waiting();
    }
    if (kind == kPublish) {
      v1::PublishResponse response;
      STEPWELL_CHECK(FrameDecoder().Decode(frame, response).ok());
      return !response.has_waiting();
    }
    if (kind != kStep && kind != kPull && kind != kLookup) return true;
    v1::Update update;
    STEPWELL_CHECK(FrameDecoder().Decode(frame, update).ok());
    changing |= kind == kStep && update.has_header();
    return !update.has_waiting();
  }

  void Call(const Piece& first) {
    const uint8_t kind = first.kind;
    Repairer::Stream stream;
    bool begun = false;
    bool committed = false;  // A stream's earlier pushes stand, whatever becomes of it.
    const auto read = [&](grpc::ByteBuffer& frame) {
      const bool later = std::exchange(begun, true);
      // A part of a version meets the others only once it has been read, and waits.
      if (later && (kind != kPublish || StreamGoesOn())) Interrupt();
      if (later && (rest_.empty() || rest_[0].kind != kind || (rest_[0].flags & kMore) == 0)) {
        return false;
      }
      const grpc::Slice bytes(repairer_.Repair(later ? Take() : first, stream));
      frame = grpc::ByteBuffer(&bytes, 1);
      return true;
    };
    const auto write = [&](const grpc::ByteBuffer& frame) {
      const bool going_on = Hear(kind, frame, committed);
      Interrupt();
      return going_on;
    };
    grpc::ServerContext call;
    ++depth_;
    const absl::Status status = service_->Serve(MethodOf(kind), call, read, write);
    --depth_;
    const bool refused = !Accepted(status) && !absl::IsCancelled(status);
    accepted_ &= !refused;
    if (refused) std::fprintf(stderr, "%s: %s\n", MethodOf(kind), status.ToString().c_str());

    const Hashes before = std::exchange(hashes_, HashModels());
    const bool reads = kind == kPull || kind == kLookup || kind == kGetStatus;
    if (reads || (refused && !committed && !absl::IsUnavailable(status))) {
      STEPWELL_CHECK(hashes_ == before);
    }
  }

  std::span<const Piece> rest_;
  int depth_ = 0;  // Calls under way.
  bool accepted_ = true;
  Repairer repairer_;
  Hashes hashes_;  // As of the last change.

  absl::Time now_ = absl::UnixEpoch();
  server::ModelOptions options_;
  server::Observer observer_;
  SmallDisk disk_;
  std::unique_ptr<server::Catalog> catalog_;
  std::unique_ptr<server::Service> service_;
};

}  // namespace

Target RequestTarget() {
  return {"requests", [](const Input& script) { return Player(script).Play(); }, RequestSeeds,
          RequestOf};
}

}  // namespace stepwell::fuzz
