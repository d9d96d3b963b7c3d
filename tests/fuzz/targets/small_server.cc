#include "tests/fuzz/targets/small_server.h"

#include <filesystem>
#include <utility>

#include "base/check.h"
#include "proto/tensors.h"

namespace stepwell::fuzz {
namespace {

template <typename Element>
uint64_t HashOf(std::span<Element> elements) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(elements.data()), elements.size_bytes()});
}

// Rows come in no set order, so their hashes are added up.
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

}  // namespace

SmallServer::SmallServer(server::Observer& observer, uint64_t memory) : observer_(observer) {
  options_.tensor_memory = memory;
  options_.scratch_dir = std::filesystem::temp_directory_path();
  options_.idle_after = absl::ZeroDuration();
  options_.clock = [this] { return now_; };
  options_.manual = true;
  CutPower();
}

absl::Status SmallServer::Call(uint8_t kind, server::FrameStream::RawRead read,
                               server::FrameStream::RawWrite write) {
  grpc::ServerContext call;
  return service_->Serve(MethodOf(kind), call, std::move(read), std::move(write));
}

void SmallServer::CutPower() {
  service_.reset();
  catalog_.reset();
  disk_.CutPower();
  auto context = std::make_shared<server::Context>(disk_.volume(), options_, observer_);
  catalog_ = server::Catalog::Start(std::move(context), /*link=*/nullptr).value();
  service_ = std::make_unique<server::Service>(catalog_->context(), nullptr);
  server::AddLeadCalls(*service_, *catalog_, nullptr);
}

void SmallServer::PassTime(absl::Duration time) {
  now_ += time;
  catalog_->Tend();
}

std::vector<std::shared_ptr<server::Model>> SmallServer::Models() const {
  std::vector<std::shared_ptr<server::Model>> models;
  const v1::GetStatusResponse status = catalog_->Status();
  for (const auto& model : status.models()) models.push_back(catalog_->Find(model.name()).value());
  return models;
}

SmallServer::Hashes SmallServer::HashModels() {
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

grpc::ByteBuffer BufferOf(const std::string& message) {
  const grpc::Slice bytes(message);
  return {&bytes, 1};
}

}  // namespace stepwell::fuzz
