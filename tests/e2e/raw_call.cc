#include "tests/e2e/raw_call.h"

#include <google/protobuf/text_format.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/grpc_status.h"
#include "stepwell/v1/service.pb.h"
#include "tests/support/eventually.h"

namespace stepwell::testing {
namespace {

namespace protobuf = google::protobuf;

std::shared_ptr<grpc::Channel> Dial(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);  // Keeps the window small.
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

std::unique_ptr<protobuf::Message> NewMessage(const protobuf::Descriptor* type) {
  return std::unique_ptr<protobuf::Message>(
      protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
}

std::string OneLine(const protobuf::Message& message) {
  protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string text;
  printer.PrintToString(message, &text);
  return text;
}

}  // namespace

// Puts an update together from its frames.
class UpdateAssembler {
 public:
  void Add(const v1::Update& frame) {
    if (frame.has_header()) Begin(frame.header());
    const char* data = frame.data().data();
    for (const v1::Slice& slice : frame.slices()) {
      Floats& values = update_.tensors[names_.at(slice.index())];
      STEPWELL_CHECK(slice.dtype() == v1::DTYPE_F32 && slice.offset() == values.size());
      values.insert(values.end(), slice.floats().begin(), slice.floats().end());
      if (!slice.floats().empty() || slice.count() == 0) continue;
      values.resize(slice.offset() + slice.count());
      std::memcpy(&values[slice.offset()], data, slice.count() * sizeof(float));
      data += slice.count() * sizeof(float);
    }
    complete_ = frame.last();
  }

  bool begun() const { return update_.generation != 0; }
  bool complete() const { return complete_; }
  RawUpdate Take() { return std::exchange(*this, {}).update_; }

 private:
  void Begin(const v1::Update::Header& header) {
    update_.generation = header.version().generation();
    update_.step = header.version().step();
    update_.outcome_step = header.outcome().step();
    update_.applied = header.outcome().applied();
    for (const v1::Tensor& tensor : header.tensors()) {
      names_.push_back(tensor.slot().empty() ? tensor.name() : tensor.name() + "/" + tensor.slot());
      uint64_t& steps = update_.steps[tensor.name()];
      steps = std::max(steps, tensor.steps());
    }
  }

  RawUpdate update_;
  std::vector<std::string> names_;
  bool complete_ = false;
};

struct RawCall::Impl {
  // Waits for the one operation that is outstanding, and says whether it succeeded.
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue.Next(&tag, &ok) && ok;
  }

  const absl::Status& End() {
    if (!ended) {
      grpc::Status status;
      stream->Finish(&status, this);
      Await();
      ended = FromGrpc(status, context);
    }
    return *ended;
  }

  const protobuf::MethodDescriptor* method = nullptr;
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  std::optional<absl::Status> ended;
  UpdateAssembler assembler;
};

RawCall::RawCall(const std::string& address, const std::string& method)
    : impl_(std::make_unique<Impl>()) {
  impl_->method = v1::Push::descriptor()->file()->service(0)->FindMethodByName(method);
  const std::string path = impl_->method ? "/stepwell.v1.ParameterServer/" + method : method;
  impl_->context.set_deadline(absl::ToChronoTime(absl::Now() + kPatience));
  impl_->stream =
      grpc::GenericStub(Dial(address)).PrepareCall(&impl_->context, path, &impl_->queue);
  impl_->stream->StartCall(impl_.get());
  impl_->Await();
}

RawCall::RawCall(RawCall&&) noexcept = default;

RawCall::~RawCall() {
  if (impl_ == nullptr) return;
  impl_->context.TryCancel();
  impl_->End().IgnoreError();
  impl_->queue.Shutdown();
  impl_->Await();
}

RawCall& RawCall::Send(const std::string& text, std::span<const float> data) {
  const std::unique_ptr<protobuf::Message> request = NewMessage(impl_->method->input_type());
  STEPWELL_CHECK(protobuf::TextFormat::ParseFromString(text, request.get()));
  if (!data.empty()) {
    request->GetReflection()->SetString(
        request.get(), request->GetDescriptor()->FindFieldByName("data"),
        std::string(reinterpret_cast<const char*>(data.data()), data.size_bytes()));
  }
  return SendBytes(request->SerializeAsString());
}

RawCall& RawCall::SendBytes(const std::string& bytes) {
  if (impl_->ended) return *this;
  const grpc::Slice slice(bytes);
  impl_->stream->Write(grpc::ByteBuffer(&slice, 1), impl_.get());
  impl_->Await();
  return *this;
}

absl::StatusOr<std::string> RawCall::ReadBytes() {
  if (!impl_->ended) {
    grpc::ByteBuffer buffer;
    impl_->stream->Read(&buffer, impl_.get());
    if (grpc::Slice slice; impl_->Await() && buffer.DumpToSingleSlice(&slice).ok()) {
      return std::string(reinterpret_cast<const char*>(slice.begin()), slice.size());
    }
  }
  RETURN_IF_ERROR(impl_->End());
  return absl::UnknownError("the call ended without another response");
}

absl::StatusOr<std::string> RawCall::Read() {
  ASSIGN_OR_RETURN(const std::string bytes, ReadBytes());
  const std::unique_ptr<protobuf::Message> response = NewMessage(impl_->method->output_type());
  STEPWELL_CHECK(response->ParseFromString(bytes));
  return OneLine(*response);
}

absl::Status RawCall::BeginUpdate() {
  do {
    ASSIGN_OR_RETURN(const std::string bytes, ReadBytes());
    v1::Update frame;
    STEPWELL_CHECK(frame.ParseFromString(bytes));
    impl_->assembler.Add(frame);
  } while (!impl_->assembler.begun());
  return absl::OkStatus();
}

absl::StatusOr<RawUpdate> RawCall::ReadUpdate() {
  while (!impl_->assembler.complete()) RETURN_IF_ERROR(BeginUpdate());
  return impl_->assembler.Take();
}

absl::Status RawCall::Finish() {
  if (!impl_->ended) {
    impl_->stream->WritesDone(impl_.get());
    impl_->Await();
  }
  while (ReadBytes().ok()) {
  }
  return impl_->End();
}

RawWorker::RawWorker(std::string address, const std::string& worker)
    : address_(std::move(address)) {
  RawCall open(address_, "Open");
  open.Send("model: 'm' takeover: true worker: '" + worker + "'");
  v1::OpenResponse response;
  while (!response.has_opened()) {
    const absl::StatusOr<std::string> bytes = open.ReadBytes();
    if (!bytes.ok()) throw std::runtime_error(Annotate(bytes.status(), "Open").ToString());
    STEPWELL_CHECK(response.ParseFromString(*bytes));
  }
  session_ = "session { " + OneLine(response.opened().session()) + "} ";
}

RawCall RawWorker::Start(const std::string& method, const std::string& text,
                         std::span<const float> data) const {
  RawCall call(address_, method);
  call.Send(session_ + text, data);
  return call;
}

absl::StatusOr<RawUpdate> RawWorker::Push(const std::string& text,
                                          std::span<const float> data) const {
  return Start("Step", text, data).ReadUpdate();
}

}  // namespace stepwell::testing
