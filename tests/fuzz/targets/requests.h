// The input of the request target is a script, whose pieces are messages to one server and things
// that happen to it.

#pragma once

#include <map>
#include <string>
#include <utility>

#include "stepwell/v1/service.pb.h"
#include "tests/fuzz/targets/target.h"

namespace stepwell::fuzz {

enum Kind : uint8_t {
  kOpen,
  kStep,
  kPull,
  kLookup,
  kWriteRows,
  kUpload,
  kImport,
  kClose,
  kHeartbeat,
  kGetCluster,
  kGetStatus,
  kCreateCheckpoint,
  kListCheckpoints,
  kDeleteCheckpoint,
  kRestore,
  kDelete,
  kPublish,
  // These are not calls.
  kTimePasses,  // A second for each byte.
  kSnapshot,
  kUnload,
  kCrash,
};

// A piece's flags.
inline constexpr uint8_t kMore = 1;  // It continues a stream of its kind.
inline constexpr uint8_t kDuring =
    2;                               // It happens while the call before it reads, writes or waits.
inline constexpr uint8_t kAsIs = 4;  // It is not repaired.

// Both are null for what is not a call.
const google::protobuf::Message* RequestOf(uint8_t kind);
const char* MethodOf(uint8_t kind);

std::vector<Input> RequestSeeds();

// Fills in what a client would know and a mutation cannot, so that most calls get past the first
// checks:
//   - A session with no id becomes its worker's latest, and a push's sequence then counts from that
//     session's last: 1 is new, and 0 is a retry.
//   - A `held` with no generation is given the model's.
//   - A slice with no count takes the rest of its tensor, and rows with no width take their
//   table's.
//   - `data` is cut or repeated, to the length that the slices need.
class Repairer {
 public:
  void NoteSession(const v1::Session& session);
  void NoteModel(const std::string& name, uint64_t generation, std::vector<v1::Tensor> tensors);

  // What the earlier messages of a stream have said.
  struct Stream {
    std::string model;
    std::string worker;
    std::vector<v1::Tensor> tensors;
  };
  std::string Repair(const Piece& piece, Stream& stream);

 private:
  struct Seat {
    v1::Session session;
    uint64_t sequence = 0;
  };
  struct Model {
    uint64_t generation = 0;
    std::vector<v1::Tensor> tensors;
  };

  std::map<std::pair<std::string, std::string>, Seat> seats_;
  std::map<std::string, Model> models_;
};

}  // namespace stepwell::fuzz
