#include "server/rpc/peer_certificates.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/security/auth_context.h>
#include <grpcpp/server_context.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <memory>

#include "base/text_file.h"
#include "proto/credentials.h"
#include "server/net/host_port.h"

namespace stepwell::server {
namespace {

constexpr size_t kMostConnectionsRemembered = 1024;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;
using Certificates = Owned<STACK_OF(X509)>;

// The certificates in `pem`, in order, up to the first that cannot be read.
Certificates ParseCertificates(const std::string& pem) {
  Certificates found(sk_X509_new_null(),
                     [](STACK_OF(X509) * all) { sk_X509_pop_free(all, X509_free); });
  const Owned<BIO> source(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free_all);
  while (X509* const next = PEM_read_bio_X509(source.get(), nullptr, nullptr, nullptr)) {
    if (sk_X509_push(found.get(), next) <= 0) X509_free(next);
  }
  return found;
}

Owned<X509_STORE> TrustIn(const std::filesystem::path& ca) {
  Owned<X509_STORE> store(X509_STORE_new(), X509_STORE_free);
  if (ca == kSystemRoots) {
    X509_STORE_set_default_paths(store.get());
    return store;
  }
  const Certificates roots = ParseCertificates(ReadTextFile(ca).value_or(""));
  for (int index = 0; index < sk_X509_num(roots.get()); ++index) {
    X509_STORE_add_cert(store.get(), sk_X509_value(roots.get(), index));
  }
  X509_STORE_set_flags(store.get(), X509_V_FLAG_PARTIAL_CHAIN);  // The CA need not be a root.
  return store;
}

bool NamesHost(X509* certificate, const std::string& host) {
  constexpr int kNotAnAddress = -2;
  const int as_address = X509_check_ip_asc(certificate, host.c_str(), 0);
  if (as_address != kNotAnAddress) return as_address == 1;
  const size_t length = host.size() - (host.ends_with('.') ? 1 : 0);
  return X509_check_host(certificate, host.data(), length, 0, nullptr) == 1;
}

std::string PropertyOf(const grpc::ServerContext& call, const char* name) {
  const std::shared_ptr<const grpc::AuthContext> context = call.auth_context();
  if (!context) return "";
  const std::vector<grpc::string_ref> values = context->FindPropertyValues(name);
  return values.empty() ? "" : std::string(values.front().data(), values.front().size());
}

void AddHostsOf(Copies& copies, std::vector<std::string>& hosts) {
  v1::GetClusterResponse cluster;
  copies.Describe(cluster);
  for (v1::GetClusterResponse::Copies& shard : *cluster.mutable_copies()) {
    shard.add_standbys(shard.primary());
    for (const std::string& address : shard.standbys()) {
      if (const auto parsed = HostPort::Parse(address); parsed.ok()) hosts.push_back(parsed->host);
    }
  }
}

}  // namespace

absl::Status PeerCertificates::Check(const grpc::ServerContext& call, Copies* copies) {
  std::pair connection(call.peer(), PropertyOf(call, GRPC_X509_PEM_CERT_PROPERTY_NAME));
  if (const absl::MutexLock lock(&mu_); passed_.contains(connection)) return absl::OkStatus();

  std::vector<std::string> hosts = hosts_;
  if (copies != nullptr) AddHostsOf(*copies, hosts);
  const bool passes =
      IsPeers(connection.second, PropertyOf(call, GRPC_X509_PEM_CERT_CHAIN_PROPERTY_NAME), hosts);
  ERR_clear_error();  // Otherwise this thread's next TLS call would report these errors as its own.
  if (!passes) {
    // The caller may be a new copy of the lead, which the arbiter knows of.
    if (copies != nullptr) copies->Doubt(0);
    return absl::PermissionDeniedError(
        "this call is for the cluster's servers, and needs a server's certificate that comes from "
        "--tls-peer-ca and names a host in --cluster, or a copy's --advertise");
  }
  const absl::MutexLock lock(&mu_);
  if (passed_.size() >= kMostConnectionsRemembered) passed_.clear();
  passed_.insert(std::move(connection));
  return absl::OkStatus();
}

bool PeerCertificates::IsPeers(const std::string& leaf, const std::string& chain,
                               const std::vector<std::string>& hosts) const {
  const Certificates shown = ParseCertificates(leaf + chain);
  if (leaf.empty() || sk_X509_num(shown.get()) <= 0) return false;
  X509* const own = sk_X509_value(shown.get(), 0);
  if (std::ranges::none_of(hosts, [&](const std::string& host) { return NamesHost(own, host); })) {
    return false;
  }
  const Owned<X509_STORE> trusted = TrustIn(ca_);
  const Owned<X509_STORE_CTX> check(X509_STORE_CTX_new(), X509_STORE_CTX_free);
  return check && X509_STORE_CTX_init(check.get(), trusted.get(), own, shown.get()) == 1 &&
         X509_STORE_CTX_set_purpose(check.get(), X509_PURPOSE_SSL_SERVER) == 1 &&
         X509_verify_cert(check.get()) == 1;
}

}  // namespace stepwell::server
