#include <array>
#include <memory>

#include "proto/tensors.h"
#include "tests/fuzz/targets/requests.h"

namespace stepwell::fuzz {
namespace {

using google::protobuf::Message;

// Enough for a tensor of several chunks.
constexpr uint64_t kMostRepairedBytes = uint64_t{1} << 20;

struct CallType {
  const char* method = nullptr;
  const Message* request = nullptr;
};

CallType CallOf(uint8_t kind) {
  static const std::array<CallType, Piece::kKinds> calls = {{
      {"Open", &v1::OpenRequest::default_instance()},
      {"Step", &v1::StepRequest::default_instance()},
      {"Pull", &v1::PullRequest::default_instance()},
      {"Lookup", &v1::LookupRequest::default_instance()},
      {"WriteRows", &v1::WriteRowsRequest::default_instance()},
      {"Upload", &v1::UploadRequest::default_instance()},
      {"Import", &v1::ImportRequest::default_instance()},
      {"Close", &v1::CloseRequest::default_instance()},
      {"Heartbeat", &v1::HeartbeatRequest::default_instance()},
      {"GetCluster", &v1::GetClusterRequest::default_instance()},
      {"GetStatus", &v1::GetStatusRequest::default_instance()},
      {"CreateCheckpoint", &v1::CreateCheckpointRequest::default_instance()},
      {"ListCheckpoints", &v1::ListCheckpointsRequest::default_instance()},
      {"DeleteCheckpoint", &v1::DeleteCheckpointRequest::default_instance()},
      {"Restore", &v1::RestoreRequest::default_instance()},
      {"Delete", &v1::DeleteRequest::default_instance()},
      {"Publish", &v1::PublishRequest::default_instance()},
  }};
  return calls.at(kind);
}

// Null unless `message` has such a field, and it is set.
template <typename Field>
Field* FieldIn(Message& message, const char* name) {
  const auto* field = message.GetDescriptor()->FindFieldByName(name);
  if (field == nullptr || !message.GetReflection()->HasField(message, field)) return nullptr;
  return static_cast<Field*>(message.GetReflection()->MutableMessage(&message, field));
}

template <typename Element>
std::vector<Element*> ElementsIn(Message& message, const char* name) {
  const auto* field = message.GetDescriptor()->FindFieldByName(name);
  const auto& access = *message.GetReflection();
  std::vector<Element*> elements;
  for (int i = 0; field != nullptr && i < access.FieldSize(message, field); ++i) {
    elements.push_back(static_cast<Element*>(access.MutableRepeatedMessage(&message, field, i)));
  }
  return elements;
}

// Returns how much data the slice needs. Nonsense gives nonsense, which the server is to refuse.
uint64_t RepairSlice(v1::Slice& slice, const std::vector<v1::Tensor>& tensors) {
  if (!slice.floats().empty() || !slice.ints().empty()) return 0;
  if (slice.dtype() == v1::DTYPE_BYTES) return slice.count();
  if (slice.index() < tensors.size()) {
    const v1::Tensor& tensor = tensors[slice.index()];
    const v1::Rows::Form form = slice.rows().form();
    if (!slice.has_rows() && slice.count() == 0) {
      slice.set_count(ElementCount(tensor) - slice.offset());
    } else if (slice.has_rows() && slice.rows().width() == 0 && tensor.shape_size() == 2 &&
               v1::Rows::Form_IsValid(form)) {
      slice.mutable_rows()->set_width(WidthOf(tensor, form));
    }
  }
  const uint64_t count = slice.count();
  if (slice.encoded_bytes() > 0) return slice.encoded_bytes();
  if (!IsElementType(slice.dtype()) && !IsBits(slice.dtype())) {
    return count + (count + 255) / 256 * sizeof(float);
  }
  const uint64_t element = ElementBytes(FromProto(slice.dtype()));
  if (!slice.has_rows()) return count * element;
  const uint64_t numbers = HasSteps(slice.rows().form()) ? 2 : 1;
  return count * (numbers * sizeof(int64_t) + slice.rows().width() * element);
}

void RepairFrame(Message& request, const std::vector<v1::Tensor>& tensors) {
  const auto* field = request.GetDescriptor()->FindFieldByName("data");
  if (field == nullptr) return;
  uint64_t needed = 0;
  for (v1::Slice* slice : ElementsIn<v1::Slice>(request, "slices")) {
    needed += RepairSlice(*slice, tensors);
  }
  if (needed > kMostRepairedBytes) return;
  std::string data = request.GetReflection()->GetString(request, field);
  while (!data.empty() && data.size() < needed) data += data;
  data.resize(needed);
  request.GetReflection()->SetString(&request, field, std::move(data));
}

}  // namespace

const Message* RequestOf(uint8_t kind) { return CallOf(kind).request; }
const char* MethodOf(uint8_t kind) { return CallOf(kind).method; }

void Repairer::NoteSession(const v1::Session& session) {
  seats_[{session.model(), session.worker()}] = {session};
}

void Repairer::NoteModel(const std::string& name, uint64_t generation,
                         std::vector<v1::Tensor> tensors) {
  models_[name] = {generation, std::move(tensors)};
}

std::string Repairer::Repair(const Piece& piece, Stream& stream) {
  const std::unique_ptr<Message> request(RequestOf(piece.kind)->New());
  if ((piece.flags & kAsIs) != 0 || !request->ParseFromString(piece.bytes)) return piece.bytes;

  if (auto* session = FieldIn<v1::Session>(*request, "session"); session && session->id() == 0) {
    stream = {session->model(), session->worker(), models_[session->model()].tensors};
    if (const Seat& seat = seats_[{stream.model, stream.worker}]; seat.session.id() != 0) {
      *session = seat.session;
    }
  }
  if (piece.kind == kPull && stream.model.empty()) {
    stream.model = static_cast<const v1::PullRequest&>(*request).model();
  }
  auto* push = FieldIn<v1::Push>(*request, "push");
  if (push != nullptr) {
    push->set_sequence(seats_[{stream.model, stream.worker}].sequence += push->sequence());
  }
  auto* held = FieldIn<v1::Version>(push == nullptr ? *request : *push, "held");
  if (held != nullptr && held->generation() == 0) {
    held->set_generation(models_[stream.model].generation);
  }
  if (const auto own = ElementsIn<v1::Tensor>(*request, "tensors"); !own.empty()) {
    stream.tensors.clear();
    for (const v1::Tensor* tensor : own) stream.tensors.push_back(*tensor);
  }
  RepairFrame(*request, stream.tensors);
  return request->SerializeAsString();
}

}  // namespace stepwell::fuzz
