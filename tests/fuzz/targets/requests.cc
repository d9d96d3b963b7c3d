// Plays a script against the handlers of a server that is alone, on one thread. Besides not
// crashing, the server must keep to these:
//   - A call that it refuses, or that only reads, changes no model.
//   - After a power cut, it recovers every model, bit for bit.

#include "tests/fuzz/targets/requests.h"

#include <algorithm>
#include <cstdio>

#include "base/check.h"
#include "tests/fuzz/targets/small_server.h"

namespace stepwell::fuzz {
namespace {

class Player {
 public:
  explicit Player(const Input& script) : rest_(script) {}

  // Whether every call succeeded, or was left waiting.
  bool Play() {
    while (!rest_.empty()) PlayNext();
    Crash();
    return accepted_;
  }

 private:
  void Crash() {
    server_.CutPower();
    STEPWELL_CHECK(server_.HashModels() == hashes_);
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
      server_.PassTime(absl::Seconds(piece.bytes.size()));
      hashes_ = server_.HashModels();
    } else if (piece.kind == kSnapshot) {
      for (const auto& model : server_.Models()) STEPWELL_CHECK(model->Snapshot().ok());
    } else if (piece.kind == kUnload) {
      for (const auto& model : server_.Models()) model->UnloadIfIdle();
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
      hashes_ = server_.HashModels();
      PlayNext();
    }
  }

  // Looks at an answer, and returns false if it says that the call is waiting.
  bool Hear(uint8_t kind, const grpc::ByteBuffer& frame, bool& changing) {
    if (kind == kOpen) {
      v1::OpenResponse response;
      STEPWELL_CHECK(FrameDecoder().Decode(frame, response).ok());
      if (response.has_opened()) server_.repairer().NoteSession(response.opened().session());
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
      frame = BufferOf(server_.repairer().Repair(later ? Take() : first, stream));
      return true;
    };
    const auto write = [&](const grpc::ByteBuffer& frame) {
      const bool going_on = Hear(kind, frame, committed);
      Interrupt();
      return going_on;
    };
    ++depth_;
    const absl::Status status = server_.Call(kind, read, write);
    --depth_;
    const bool refused = !Accepted(status) && !absl::IsCancelled(status);
    accepted_ &= !refused;
    if (refused) std::fprintf(stderr, "%s: %s\n", MethodOf(kind), status.ToString().c_str());

    const SmallServer::Hashes before = std::exchange(hashes_, server_.HashModels());
    const bool reads = kind == kPull || kind == kLookup || kind == kGetStatus;
    if (reads || (refused && !committed && !absl::IsUnavailable(status))) {
      STEPWELL_CHECK(hashes_ == before);
    }
  }

  std::span<const Piece> rest_;
  int depth_ = 0;  // Calls under way.
  bool accepted_ = true;
  server::Observer observer_;
  SmallServer server_{observer_};
  SmallServer::Hashes hashes_;  // As of the last change.
};

}  // namespace

Target RequestTarget() {
  return {"requests", [](const Input& script) { return Player(script).Play(); }, RequestSeeds,
          RequestOf};
}

}  // namespace stepwell::fuzz
