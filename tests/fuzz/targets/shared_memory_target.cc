// Plays a client on the server's own host, whose Step and Lookup calls go through real shared
// memory and pipes. Besides not crashing, the server must keep to these:
//   - It takes in only data that lies within a slot, and its updates fill the slots in turn.
//   - A lookup, or a call that it refuses before answering any push, changes no model.
//   - Its model is that of a twin server, which gets the same frames with the data inside them.
//   - A call that has ended holds no descriptor and no shared memory, and once the model is deleted
//     no memory at all is reserved.
//
// There is one thread. So the client writes all of a call's messages into the pipe at once, and
// fills each slot at the moment when the server is about to read it.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <deque>
#include <filesystem>
#include <functional>
#include <optional>
#include <type_traits>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "proto/error_detail.h"
#include "proto/shared_ring.h"
#include "tests/fuzz/targets/small_server.h"

namespace stepwell::fuzz {
namespace {

enum LocalKind : uint8_t {
  // A message starts a call, which goes on until a piece that is neither of its kind nor kRawBytes.
  // A frame's `data` goes into the slot that its `shared` names, whose size, if 0, is filled in.
  kStepMessage,
  kLookupMessage,
  kRawBytes,  // Goes into the pipe with no length before it, or else to gRPC as a message.
  kEndOfCall,
  kTightMemory,    // As the first piece: the server has a low memory limit.
  kNoRoomToShare,  // From now on, other clients have all the memory that may be shared.
};

// A flag of a frame, beside kAsIs: its data stays in the message.
constexpr uint8_t kUnshared = 1;

const google::protobuf::Message* LocalMessageOf(uint8_t kind) {
  if (kind == kStepMessage) return RequestOf(kStep);
  return kind == kLookupMessage ? RequestOf(kLookup) : nullptr;
}

std::string WithLength(const std::string& message) {
  const auto length = static_cast<uint32_t>(message.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + message;
}

// A client's end of a pipe. Unlike MessagePipes, it can send any bytes and close one pipe alone.
class PipeEnd {
 public:
  // If the server no longer has the pipe, nothing is read or written.
  PipeEnd(const v1::SharedMemory::Pipe& pipe, int mode) {
    const std::string path = absl::StrCat("/proc/self/fd/", pipe.descriptor_number());
    std::error_code closed;
    if (std::filesystem::read_symlink(path, closed) == absl::StrCat("pipe:[", pipe.inode(), "]")) {
      descriptor_ = open(path.c_str(), mode | O_CLOEXEC | O_NONBLOCK);
    }
  }
  PipeEnd(const PipeEnd&) = delete;
  PipeEnd& operator=(const PipeEnd&) = delete;
  ~PipeEnd() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  // Writes as much as fits, and returns whether that was all.
  bool Write(const std::string& bytes) const {
    return write(descriptor_, bytes.data(), bytes.size()) == std::ssize(bytes);
  }

  std::string ReadAll() const {
    std::string bytes;
    std::array<char, 4096> block{};
    for (ssize_t got = 0; (got = read(descriptor_, block.data(), block.size())) > 0;) {
      bytes.append(block.data(), got);
    }
    return bytes;
  }

 private:
  int descriptor_ = -1;
};

// Says when the server is about to read a frame's data, and how much.
struct FrameWatcher final : server::Observer {
  void OnReceived(uint64_t bytes) override { on_frame(bytes); }

  std::function<void(uint64_t)> on_frame = [](uint64_t) {};
};

// A SmallServer with one model, which one worker has opened.
class TrainingServer : public SmallServer {
 public:
  // What the server shares depends on its `limit`. All of that but kMemory is reserved at once.
  TrainingServer(server::Observer& observer, uint64_t limit)
      : SmallServer(observer, limit),
        ballast_(workspace().budget.TryReserve(limit - kMemory).value()) {
    const Piece open = PieceOf(RequestOf, kOpen, 0, R"(model: 'm' worker: '0'
        hyperparameters { optimizer { adam {} } }
        tensors { name: 'w' shape: 300 } slices {}
        tensors { name: 'mean' shape: 2 role: ROLE_BUFFER } slices { index: 1 }
        tensors { name: 't' shape: [0, 256] role: ROLE_TABLE table {} })");
    Repairer::Stream stream;
    const auto note_session = [&](const grpc::ByteBuffer& frame) {
      v1::OpenResponse response;
      STEPWELL_CHECK(FrameDecoder().Decode(frame, response).ok());
      session_ = response.opened().session();
      return true;
    };
    STEPWELL_CHECK(Send(kOpen, {repairer().Repair(open, stream)}, note_session).ok());
    repairer().NoteSession(session_);
  }

  server::Workspace& workspace() { return catalog().context().workspace; }

  // Makes one Step call of these frames, as this server's worker.
  absl::Status Push(std::vector<v1::StepRequest> frames) {
    std::vector<std::string> messages;
    for (v1::StepRequest& frame : frames) {
      *frame.mutable_session() = session_;
      messages.push_back(frame.SerializeAsString());
    }
    return Send(kStep, messages, [](const grpc::ByteBuffer& frame) {
      v1::Update update;
      return FrameDecoder().Decode(frame, update).ok() && !update.has_waiting();
    });
  }

  void CheckThatNothingIsLeft() {
    v1::DeleteRequest request;
    request.set_model("m");
    request.set_force(true);
    STEPWELL_CHECK(catalog().Delete(request).ok());
    STEPWELL_CHECK(workspace().budget.reserved() == ballast_.bytes());
    STEPWELL_CHECK(workspace().lookup_allowance.reserved() == 0);
  }

 private:
  absl::Status Send(Kind kind, const std::vector<std::string>& messages,
                    server::FrameStream::RawWrite write) {
    auto next = messages.begin();
    const auto read = [&](grpc::ByteBuffer& frame) {
      if (next == messages.end()) return false;
      frame = BufferOf(*next++);
      return true;
    };
    return Call(kind, read, std::move(write));
  }

  const MemoryBudget::Reservation ballast_;
  v1::Session session_;
};

// What became of a call.
struct LocalOutcome {
  absl::Status status;
  size_t unanswered = 0;  // Whole pushes or lookups that got no whole update.
  bool answered = false;  // An update began.
  // The frames of pushes that the server took in, each with its data inside it. Unset if the client
  // sent bytes that it cannot follow itself.
  std::optional<std::vector<v1::StepRequest>> taken = std::vector<v1::StepRequest>();
};

// The client's side of one call.
template <typename Request>
class LocalCall {
 public:
  LocalCall(SmallServer& server, std::span<const Piece> pieces) : server_(server), rest_(pieces) {}

  // `watcher` is the server's observer.
  LocalOutcome Make(FrameWatcher& watcher) && {
    auto idle = std::exchange(watcher.on_frame, [this](uint64_t bytes) { FillSlot(bytes); });
    const auto read = [this](grpc::ByteBuffer& frame) { return SendOverGrpc(frame); };
    const auto write = [this](const grpc::ByteBuffer& frame) { return HearOverGrpc(frame); };
    outcome_.status = server_.Call(kKind, read, write);
    watcher.on_frame = std::move(idle);
    if (updates_) HearFromPipe(updates_->ReadAll());
    return std::move(outcome_);
  }

 private:
  static constexpr bool kIsStep = std::is_same_v<Request, v1::StepRequest>;
  static constexpr Kind kKind = kIsStep ? kStep : kLookup;

  struct Frame {
    Request request;
    std::string contents;  // For its slot.
  };

  static bool IsLast(const v1::StepRequest& frame) { return frame.has_push(); }
  static bool IsLast(const v1::LookupRequest& frame) { return frame.last(); }

  // Takes the next piece, and returns its bytes as they are sent.
  std::string NextMessage() {
    const Piece& piece = rest_.front();
    rest_ = rest_.subspan(1);
    Request request;
    if (piece.kind == kRawBytes || !request.ParseFromString(server_.repairer().Repair(
                                       {kKind, piece.flags, piece.bytes}, stream_))) {
      outcome_.taken.reset();
      return piece.bytes;
    }
    if constexpr (!kIsStep) request.clear_state();  // The server would wait for it, on a timer.
    if (request.want_shared_memory() || request.use_pipes() || request.released()) {
      uses_pipes_ |= request.use_pipes() && !request.want_shared_memory();
      return request.SerializeAsString();
    }
    std::string contents;
    if ((piece.flags & kUnshared) == 0) {
      contents.swap(*request.mutable_data());
      if (request.shared().size() == 0) request.mutable_shared()->set_size(contents.size());
    }
    if (IsLast(request)) ++outcome_.unanswered;
    frames_.push_back({request, std::move(contents)});
    return request.SerializeAsString();
  }

  bool SendOverGrpc(grpc::ByteBuffer& frame) {
    if (rest_.empty()) return false;
    frame = BufferOf(NextMessage());
    if (uses_pipes_) SendRestThroughPipe();
    return true;
  }

  // It closes the pipe too, so the server never waits: neither to read nor to write.
  void SendRestThroughPipe() {
    std::string bytes;
    while (!rest_.empty()) {
      const bool raw = rest_.front().kind == kRawBytes;
      bytes += raw ? NextMessage() : WithLength(NextMessage());
    }
    // If they do not all fit, the server sees a message that is cut short.
    PipeEnd(requests_, O_RDWR).Write(bytes);
  }

  // The server is about to read that many bytes of the next frame's data.
  void FillSlot(uint64_t bytes) {
    if (frames_.empty()) return STEPWELL_CHECK(!outcome_.taken);
    Frame frame = std::move(frames_.front());
    frames_.pop_front();
    Request& request = frame.request;
    if (request.has_shared()) {
      if (!IsWithinSlot(request.shared())) return STEPWELL_CHECK(!outcome_.taken);
      ring_->Restart();
      for (uint32_t slot = 0; slot < request.shared().slot(); ++slot) ring_->Send(0);
      const std::span<std::byte> slot = ring_->next_slot();
      char* const start = reinterpret_cast<char*>(slot.data());
      frame.contents.copy(start, slot.size());
      request.set_data(start, request.shared().size());
      request.clear_shared();
    }
    if (!outcome_.taken) return;
    STEPWELL_CHECK(bytes == request.data().size());
    if constexpr (kIsStep) outcome_.taken->push_back(std::move(request));
  }

  bool IsWithinSlot(const v1::SharedData& data) const {
    return ring_ && data.slot() < ring_->offer().slots() &&
           data.size() <= ring_->offer().slot_bytes();
  }

  // Returns false, as a client that has gone, if the call is waiting.
  bool HearOverGrpc(const grpc::ByteBuffer& frame) {
    v1::Update update;
    STEPWELL_CHECK(FrameDecoder().Decode(frame, update).ok());
    const v1::SharedMemory& offer = update.shared_memory();
    if (offer.slots() > 0) ring_ = SharedRing::Attach(offer).value();
    if (offer.has_updates()) {
      requests_ = offer.requests();
      updates_.emplace(offer.updates(), O_RDONLY);
    }
    Hear(update);
    return !update.has_waiting();
  }

  void HearFromPipe(std::string_view bytes) {
    for (uint32_t length = 0; bytes.size() >= sizeof(length);) {
      std::memcpy(&length, bytes.data(), sizeof(length));
      if (length > bytes.size() - sizeof(length)) break;
      v1::Update update;
      STEPWELL_CHECK(update.ParseFromString(std::string(bytes.substr(sizeof(length), length))));
      STEPWELL_CHECK(update.data().empty());
      Hear(update);
      bytes.remove_prefix(sizeof(length) + length);
    }
    // A message is cut short only if the pipe was full, which ends the call.
    STEPWELL_CHECK(bytes.empty() || absl::IsCancelled(outcome_.status));
  }

  void Hear(const v1::Update& update) {
    if (update.has_header()) {
      outcome_.answered = true;
      slots_filled_ = 0;
    }
    if (update.has_shared()) {
      STEPWELL_CHECK(IsWithinSlot(update.shared()));
      STEPWELL_CHECK(update.shared().slot() == slots_filled_ % ring_->offer().slots());
      ++slots_filled_;
    }
    if (update.last() && outcome_.unanswered > 0) --outcome_.unanswered;
  }

  SmallServer& server_;
  std::span<const Piece> rest_;
  Repairer::Stream stream_;
  LocalOutcome outcome_;

  std::deque<Frame> frames_;  // Sent, and not yet taken in.
  std::unique_ptr<SharedRing> ring_;
  uint32_t slots_filled_ = 0;  // By the latest update.
  v1::SharedMemory::Pipe requests_;
  std::optional<PipeEnd> updates_;
  bool uses_pipes_ = false;
};

class LocalClient {
 public:
  explicit LocalClient(uint64_t limit)
      : server_(watcher_, limit),
        twin_(std::in_place, twins_observer_, limit),
        others_(server_.workspace().ring_share),
        hashes_(server_.HashModels()) {}

  // Whether every push and lookup was answered, and nothing was refused.
  bool Play(std::span<const Piece> rest) {
    bool accepted = true;
    while (!rest.empty()) {
      const uint8_t kind = rest.front().kind;
      size_t length = 1;
      if (LocalMessageOf(kind) != nullptr) {
        const auto ends = [&](const Piece& each) {
          return each.kind != kind && each.kind != kRawBytes;
        };
        length = std::ranges::find_if(rest, ends) - rest.begin();
        accepted &= Call(rest.first(length));
      } else if (kind == kNoRoomToShare) {
        STEPWELL_CHECK(others_.TryGrow(server_.workspace().ring_share.limit() - others_.bytes()));
      }
      rest = rest.subspan(length);
    }
    if (twin_) STEPWELL_CHECK(twin_->HashModels() == hashes_);
    server_.CheckThatNothingIsLeft();
    return accepted;
  }

 private:
  static size_t CountShared() { return CountDescriptors("pipe:") + CountDescriptors("/memfd:"); }

  static bool MayLackRoom(const absl::Status& status) {
    return absl::IsResourceExhausted(status) || absl::IsUnavailable(status);
  }

  bool Call(std::span<const Piece> pieces) {
    const bool pushes = pieces.front().kind == kStepMessage;
    const size_t descriptors = CountShared();
    LocalOutcome outcome = pushes ? LocalCall<v1::StepRequest>(server_, pieces).Make(watcher_)
                                  : LocalCall<v1::LookupRequest>(server_, pieces).Make(watcher_);
    STEPWELL_CHECK(CountShared() == descriptors);
    STEPWELL_CHECK(server_.workspace().ring_share.reserved() == others_.bytes());

    // A call on pipes is cancelled when its client closes them.
    const absl::Status& status = outcome.status;
    const bool refused = !Accepted(status) && !absl::IsCancelled(status);
    if (refused) std::fprintf(stderr, "%s\n", status.ToString().c_str());
    const bool may_have_stepped = !refused || outcome.answered || absl::IsUnavailable(status) ||
                                  DetailOf(status).reason() == v1::ErrorDetail::REASON_DIVERGED;
    const SmallServer::Hashes before = std::exchange(hashes_, server_.HashModels());
    STEPWELL_CHECK(hashes_ == before || (pushes && may_have_stepped));

    // Shared memory is part of the budget, so the two servers do not run out of it together.
    if (pushes && twin_ &&
        (!outcome.taken || MayLackRoom(status) ||
         MayLackRoom(twin_->Push(*std::move(outcome.taken))))) {
      twin_.reset();
    }
    return !refused && outcome.unanswered == 0;
  }

  FrameWatcher watcher_;
  TrainingServer server_;
  server::Observer twins_observer_;
  std::optional<TrainingServer> twin_;  // Unset once it cannot be kept in step.
  MemoryBudget::Reservation others_;    // What other clients share with the server.
  SmallServer::Hashes hashes_;          // As of the last call.
};

bool RunSharedMemory(const Input& script) {
  const bool tight = !script.empty() && script.front().kind == kTightMemory;
  return LocalClient(uint64_t{tight ? 128U : 1024U} << 20).Play(script);
}

Piece StepMessage(const std::string& text, uint8_t flags = 0) {
  return PieceOf(LocalMessageOf, kStepMessage, flags, text);
}

Piece LookupMessage(const std::string& text, uint8_t flags = 0) {
  return PieceOf(LocalMessageOf, kLookupMessage, flags, text);
}

// Sound as floats of any type, as ids and as int8.
constexpr const char* kSlotData = " data: '1234456778901231345134501234' ";

Piece StepHandshake(const std::string& options = "want_pipes: true") {
  return StepMessage("session { model: 'm' worker: '0' } want_shared_memory: true " + options);
}

Piece LookupHandshake(const std::string& options = "want_pipes: true") {
  return LookupMessage("model: 'm' want_shared_memory: true " + options);
}

Piece WholePush(const std::string& options = "", uint8_t flags = 0) {
  return StepMessage(absl::StrCat("slices { index: 2 count: 3 rows {} } slices {} ",
                                  "slices { index: 1 dtype: DTYPE_BF16 }", kSlotData,
                                  "push { sequence: 1 ", options, " }"),
                     flags);
}

Piece IdsFrame(int count, const std::string& more, uint8_t flags = 0) {
  return LookupMessage(absl::StrCat("slices { name: 't' count: ", count,
                                    " rows { form: FORM_IDS } }", kSlotData, more),
                       flags);
}

Input PushesThroughSlots(bool pipes) {
  Input script = {StepHandshake("want_pipes: true preferred_slot_bytes: 2097152"),
                  WholePush(),
                  StepMessage(absl::StrCat("slices { count: 256 dtype: DTYPE_Q8 }", kSlotData)),
                  StepMessage(absl::StrCat("shared { slot: 1 } slices { offset: 256 }", kSlotData)),
                  StepMessage(R"(shared { slot: 3 } slices { name: 'mean' floats: [1, 2] }
          push { sequence: 1 held { step: 1 tensors: 3 } encoding { wire: DTYPE_F16 } })"),
                  StepMessage("released: true"),
                  StepMessage("want_shared_memory: true"),
                  WholePush("encoding { readable: true }")};
  if (pipes) script.insert(script.begin() + 1, StepMessage("use_pipes: true"));
  return script;
}

// The ring has one slot, which the second lookup's answer overfills.
Input LookupsThroughSlots(bool pipes) {
  const std::array<uint32_t, 5> ends_and_ids = {1, 3, 7, 8, 9};
  const std::string bags(reinterpret_cast<const char*>(ends_and_ids.data()), sizeof(ends_and_ids));
  Input script = {
      LookupHandshake(),
      IdsFrame(2, ""),
      IdsFrame(3, "last: true records: true"),
      IdsFrame(1200, "last: true"),
      LookupMessage("released: true"),
      LookupMessage("released: true"),
      LookupMessage(
          absl::StrCat("slices { name: 't' count: 2 rows { form: FORM_BAGS ids: 3 ",
                       "narrow_ids: true } } last: true data: '", absl::CEscape(bags), "'"),
          kAsIs)};
  if (pipes) script.insert(script.begin() + 1, LookupMessage("use_pipes: true"));
  script.insert(script.begin(), {StepHandshake(), WholePush()});
  return script;
}

std::vector<Input> SharedMemorySeeds() {
  const Piece use_pipes = StepMessage("use_pipes: true");
  const Piece raw_release = {kRawBytes, 0, WithLength(StepMessage("released: true").bytes)};
  return {PushesThroughSlots(/*pipes=*/false),
          PushesThroughSlots(/*pipes=*/true),
          LookupsThroughSlots(/*pipes=*/false),
          LookupsThroughSlots(/*pipes=*/true),
          {LookupHandshake("preferred_slot_bytes: 1048576"),
           IdsFrame(2, "shared { slot: 3 } last: true encoding { wire: DTYPE_BF16 }")},
          {StepHandshake(), use_pipes, WholePush(), raw_release, WholePush("", kUnshared)},
          // A client that cannot attach, and then asks again.
          {StepHandshake(), WholePush("", kUnshared), StepHandshake(), use_pipes, WholePush()},
          {{kTightMemory},
           StepHandshake(),
           use_pipes,
           WholePush(),
           LookupHandshake(),
           IdsFrame(2, "last: true", kUnshared)},
          {StepHandshake(""),
           WholePush(),
           {kEndOfCall},
           {kNoRoomToShare},
           StepHandshake(),
           WholePush("", kUnshared)}};
}

}  // namespace

Target SharedMemoryTarget() {
  return {"shared-memory", RunSharedMemory, SharedMemorySeeds, LocalMessageOf};
}

}  // namespace stepwell::fuzz
