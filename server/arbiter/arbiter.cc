#include "server/arbiter/arbiter.h"

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/errors.h"
#include "base/text.h"
#include "server/arbiter/etcd_arbiter.h"
#include "server/arbiter/lease_arbiter.h"

namespace stepwell::server {
namespace {

absl::StatusOr<std::unique_ptr<Arbiter>> NewOfItsKind(const ArbiterOptions& options) {
  absl::string_view url = options.url;
  const bool is_etcd = absl::ConsumePrefix(&url, "etcd://");
  if (!is_etcd && !absl::ConsumePrefix(&url, "k8s://")) {
    return InvalidArgument("expected etcd://HOST:PORT[,HOST:PORT]/KEY or k8s://NAMESPACE/NAME");
  }
  // Otherwise two servers whose URLs differ only in a trailing slash would both become primaries.
  while (absl::ConsumeSuffix(&url, "/")) {
  }
  const size_t slash = url.find('/');
  const std::string place(url.substr(0, slash));
  const std::string name(slash == absl::string_view::npos ? "" : url.substr(slash + 1));
  return is_etcd ? NewEtcdArbiter(place, name, options) : NewLeaseArbiter(place, name, options);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Arbiter>> NewArbiter(const ArbiterOptions& options) {
  // The error does not quote this URL, which may hold a password.
  if (absl::StrContains(options.url, '@')) {
    return InvalidArgument(
        "--arbiter cannot have an @; put a user and password in the file of --arbiter-credentials");
  }
  absl::StatusOr<std::unique_ptr<Arbiter>> arbiter = NewOfItsKind(options);
  if (!arbiter.ok()) return Annotate(arbiter.status(), "--arbiter ", Quoted(options.url));
  return arbiter;
}

}  // namespace stepwell::server
