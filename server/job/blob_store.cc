#include "server/job/blob_store.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/job/attachments.h"

namespace stepwell::server {
namespace {

constexpr const char* kBlobPrefix = "blob/";

std::string SessionPrefix(uint64_t model, uint64_t generation, uint64_t session) {
  return absl::StrCat(kBlobPrefix, model, "/", generation, "/", session, "/");
}

std::string BlobKey(uint64_t model, const v1::Session& session, uint64_t sequence) {
  return absl::StrCat(SessionPrefix(model, session.generation(), session.id()), sequence);
}

}  // namespace

absl::StatusOr<BlobWriter> BlobStore::NewWriter(const v1::Session& session, uint64_t sequence,
                                                const Attachments& attachments) const {
  BlobWriter writer(folder_->records(), BlobKey(folder_->id(), session, sequence), attachments);
  if (writer.bytes() > 0) {
    RETURN_IF_ERROR(context_.disk.CheckRoom(writer.bytes(), "the attachments"));
  }
  return writer;
}

absl::Status BlobStore::Replicate(const v1::Session& session, uint64_t sequence) const {
  return folder_->ReplicateRecord(BlobKey(folder_->id(), session, sequence));
}

absl::Status BlobStore::Locate(const v1::Session& session, v1::Push& push) const {
  stored::Manifest blob;
  if (std::ranges::any_of(push.attachments(), HasFramedContents)) {
    auto described = folder_->records().Describe(BlobKey(folder_->id(), session, push.sequence()));
    if (!absl::IsNotFound(described.status())) {
      ASSIGN_OR_RETURN(blob, std::move(described));
    }
  }
  std::map<std::pair<std::string, std::string>, const v1::Attachment*> sent;
  for (const v1::Attachment& each : blob.attachments()) {
    if (HasFramedContents(each)) sent[{each.worker(), each.name()}] = &each;
  }
  for (v1::Attachment& attachment : *push.mutable_attachments()) {
    attachment.clear_blob();
    attachment.clear_offset();
    if (!HasFramedContents(attachment)) continue;
    const auto found = sent.find({attachment.worker(), attachment.name()});
    if (found == sent.end() || found->second->size() != attachment.size() ||
        found->second->digest() != attachment.digest()) {
      return InvalidArgument("the server lacks the contents of attachment ",
                             Quoted(attachment.name()), "; upload them before the push");
    }
    attachment.set_blob(found->second->blob());
    attachment.set_offset(found->second->offset());
  }
  return absl::OkStatus();
}

absl::Status BlobStore::AddContents(const stored::ModelHeader& header,
                                    const v1::PullRequest& request, Reading& reading) const {
  Attachments& selected = *reading.header.mutable_attachments();
  ASSIGN_OR_RETURN(selected,
                   SelectAttachments(header, request.contents(), request.session().worker()));
  reading.header.clear_all_attachments();
  reading.tensors.source = folder_;
  ASSIGN_OR_RETURN(reading.contents,
                   BlobReader::Open(folder_->records(), context_.workspace.device, selected));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> BlobStore::List() const {
  return folder_->records().List(kBlobPrefix);
}

absl::Status BlobStore::Prune(const std::vector<std::string>& keys,
                              const std::set<std::string>& needed,
                              const stored::ModelHeader& current) const {
  std::map<std::string, uint64_t> committed;  // The last push of each session that may go on.
  for (const stored::Seat& seat : current.rounds().seats()) {
    if (seat.session() == 0 || seat.standing() == stored::Seat::STANDING_FINISHED) continue;
    committed[SessionPrefix(folder_->id(), current.generation(), seat.session())] = seat.sequence();
  }
  for (const std::string& key : keys) {
    const size_t cut = key.rfind('/') + 1;
    const auto session = committed.find(key.substr(0, cut));
    uint64_t sequence = 0;
    const bool awaited = session != committed.end() &&
                         absl::SimpleAtoi(key.substr(cut), &sequence) && sequence > session->second;
    if (!awaited && !needed.contains(key)) RETURN_IF_ERROR(folder_->records().Remove(key));
  }
  return absl::OkStatus();
}

}  // namespace stepwell::server
