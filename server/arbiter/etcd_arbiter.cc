#include "server/arbiter/etcd_arbiter.h"

#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/arbiter/etcd_client.h"
#include "server/net/host_port.h"
#include "stepwell/etcd/v3/etcd.pb.h"

namespace stepwell::server {
namespace {

class EtcdArbiter final : public Arbiter {
 public:
  EtcdArbiter(std::unique_ptr<EtcdClient> client, std::string endpoints, std::string key)
      : client_(std::move(client)), endpoints_(std::move(endpoints)), key_(std::move(key)) {}

  std::string Describe(uint32_t shard) const override {
    return absl::StrCat("etcd://", endpoints_, "/", KeyOf(shard));
  }

  absl::StatusOr<Record> Read(uint32_t shard) override {
    etcd::v3::RangeRequest request;
    request.set_key(KeyOf(shard));
    etcd::v3::RangeResponse response;
    RETURN_IF_ERROR(Annotate(client_->Call("/etcdserverpb.KV/Range", request, response).status,
                             Describe(shard)));
    if (response.entries().empty()) return Record{};
    return Record{response.entries(0).value(), absl::StrCat(response.entries(0).mod_revision())};
  }

  absl::Status Swap(uint32_t shard, const std::string& version, const std::string& text,
                    const std::string& /*holder*/) override {
    return Annotate(SwapKey(KeyOf(shard), version, text), Describe(shard));
  }

 private:
  std::string KeyOf(uint32_t shard) const { return absl::StrCat(key_, "/shard-", shard); }

  absl::Status SwapKey(const std::string& key, const std::string& version,
                       const std::string& text) {
    int64_t revision = 0;
    if (!version.empty() && !absl::SimpleAtoi(version, &revision)) {
      return absl::AbortedError("the record has another version");
    }
    etcd::v3::TxnRequest request;
    etcd::v3::TxnRequest::Comparison& unchanged = *request.add_comparisons();
    unchanged.set_property(etcd::v3::TxnRequest::Comparison::PROPERTY_MOD_REVISION);
    unchanged.set_key(key);
    unchanged.set_mod_revision(revision);
    etcd::v3::TxnRequest::Put& put = *request.add_operations()->mutable_put();
    put.set_key(key);
    put.set_value(text);

    etcd::v3::TxnResponse response;
    const EtcdClient::Outcome outcome = client_->Call("/etcdserverpb.KV/Txn", request, response);
    RETURN_IF_ERROR(outcome.status);
    if (response.succeeded()) return absl::OkStatus();
    if (outcome.repeated) {
      return Unavailable("the record has another version, perhaps from this swap's first attempt");
    }
    return absl::AbortedError("the record has another version");
  }

  const std::unique_ptr<EtcdClient> client_;
  const std::string endpoints_;
  const std::string key_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Arbiter>> NewEtcdArbiter(const std::string& endpoints,
                                                        const std::string& key,
                                                        const ArbiterOptions& options) {
  std::vector<HostPort> members;
  for (const std::string& endpoint : std::vector<std::string>(absl::StrSplit(endpoints, ','))) {
    const absl::StatusOr<HostPort> member = HostPort::Parse(endpoint);
    if (!member.ok() || member->port == 0) {
      return InvalidArgument(Quoted(endpoint), " is not HOST:PORT, such as 127.0.0.1:2379");
    }
    members.push_back(*member);
  }
  if (key.empty()) return InvalidArgument("it has no key; expected etcd://HOST:PORT/KEY");
  if (!IsPrintable(key)) return InvalidArgument("its key has a control character, or is not UTF-8");
  ASSIGN_OR_RETURN(std::unique_ptr<EtcdClient> client, EtcdClient::New(members, options));
  return std::make_unique<EtcdArbiter>(std::move(client), endpoints, key);
}

}  // namespace stepwell::server
