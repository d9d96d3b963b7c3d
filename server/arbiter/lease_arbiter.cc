#include "server/arbiter/lease_arbiter.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/arbiter/kubernetes_client.h"

namespace stepwell::server {
namespace {

constexpr const char* kRecordAnnotation = "stepwell/record";
// Kubernetes keeps the version after an update that changes nothing, so every swap changes this.
constexpr const char* kReplacedAnnotation = "stepwell/replaced-version";

constexpr size_t kLongestNamespace = 63;
constexpr size_t kLongestName = 242;  // Kubernetes allows 253, and "-SHARD" may take 11.

bool IsDnsLabel(absl::string_view label) {
  const auto allowed = [](char c) {
    return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-';
  };
  return !label.empty() && std::ranges::all_of(label, allowed) && label.front() != '-' &&
         label.back() != '-';
}

class LeaseArbiter final : public Arbiter {
 public:
  LeaseArbiter(std::unique_ptr<KubernetesClient> client, std::string name_space, std::string name,
               absl::Duration patience)
      : client_(std::move(client)),
        namespace_(std::move(name_space)),
        name_(std::move(name)),
        patience_(patience) {}

  std::string Describe(uint32_t shard) const override {
    return absl::StrCat("k8s://", namespace_, "/", NameOf(shard));
  }

  absl::StatusOr<Record> Read(uint32_t shard) override {
    const absl::StatusOr<nlohmann::json> lease = Get(shard, absl::Now() + patience_);
    RETURN_IF_ERROR(Annotate(lease.status(), Describe(shard)));
    return Record{TextAt(*lease, {"metadata", "annotations", kRecordAnnotation}),
                  VersionOf(*lease)};
  }

  absl::Status Swap(uint32_t shard, const std::string& version, const std::string& text,
                    const std::string& holder) override {
    return Annotate(Replace(shard, version, text, holder), Describe(shard));
  }

 private:
  static std::string VersionOf(const nlohmann::json& lease) {
    return TextAt(lease, {"metadata", "resourceVersion"});
  }

  std::string NameOf(uint32_t shard) const { return absl::StrCat(name_, "-", shard); }

  std::string Leases() const {
    return absl::StrCat("/apis/coordination.k8s.io/v1/namespaces/", namespace_, "/leases");
  }

  std::string PathOf(uint32_t shard) const { return absl::StrCat(Leases(), "/", NameOf(shard)); }

  // Returns the Lease or, if it does not exist, a blank one with no version.
  absl::StatusOr<nlohmann::json> Get(uint32_t shard, absl::Time deadline) {
    absl::StatusOr<nlohmann::json> lease = client_->Call("GET", PathOf(shard), nullptr, deadline);
    if (absl::IsNotFound(lease.status())) {
      return nlohmann::json{{"apiVersion", "coordination.k8s.io/v1"},
                            {"kind", "Lease"},
                            {"metadata", {{"name", NameOf(shard)}}}};
    }
    if (lease.ok() && (TextAt(*lease, {"kind"}) != "Lease" || VersionOf(*lease).empty())) {
      return InvalidArgument("the answer is not a Lease");
    }
    return lease;
  }

  // An update replaces the whole Lease, so it starts from the current one, to keep what others have
  // put there. It also keeps the uid, without which an update would recreate a deleted Lease.
  absl::Status Replace(uint32_t shard, const std::string& version, const std::string& text,
                       const std::string& holder) {
    const absl::Time deadline = absl::Now() + patience_;
    ASSIGN_OR_RETURN(nlohmann::json lease, Get(shard, deadline));
    if (VersionOf(lease) != version) return absl::AbortedError("the record has another version");
    const nlohmann::json annotations{{kRecordAnnotation, text}, {kReplacedAnnotation, version}};
    lease.merge_patch(
        {{"metadata", {{"annotations", annotations}}}, {"spec", {{"holderIdentity", holder}}}});
    return version.empty() ? client_->Call("POST", Leases(), lease, deadline).status()
                           : client_->Call("PUT", PathOf(shard), lease, deadline).status();
  }

  const std::unique_ptr<KubernetesClient> client_;
  const std::string namespace_;
  const std::string name_;
  const absl::Duration patience_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Arbiter>> NewLeaseArbiter(const std::string& name_space,
                                                         const std::string& name,
                                                         const ArbiterOptions& options) {
  if (name.empty()) return InvalidArgument("it has no name; expected k8s://NAMESPACE/NAME");
  if (!IsDnsLabel(name_space) || name_space.size() > kLongestNamespace) {
    return InvalidArgument(Quoted(name_space), " is not a namespace's name, which has up to ",
                           kLongestNamespace, " lower-case letters, digits and inner dashes");
  }
  const std::vector<absl::string_view> labels = absl::StrSplit(name, '.');
  if (!std::ranges::all_of(labels, IsDnsLabel) || name.size() > kLongestName) {
    return InvalidArgument(Quoted(name), " is not a Lease's name, which has up to ", kLongestName,
                           " lower-case letters, digits, and inner dashes and dots");
  }
  ASSIGN_OR_RETURN(std::unique_ptr<KubernetesClient> client, KubernetesClient::New(options));
  return std::make_unique<LeaseArbiter>(std::move(client), name_space, name, options.patience);
}

}  // namespace stepwell::server
