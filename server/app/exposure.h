// What other machines may reach: the rule for the two addresses, and that for the admin pages.

#pragma once

#include "absl/status/status.h"
#include "server/app/settings.h"
#include "server/telemetry/admin_pages.h"

namespace stepwell::server {

// InvalidArgument if the server would let other machines in unchecked, or send them its token in
// clear. With `config.insecure` each of those is only a warning in the log.
absl::Status CheckExposure(const ServerConfig& config);

// Answers a request to the admin port, which is `exposed` if it is off loopback.
//
// The probes, and the series that name no model, are open to all. The rest needs a token if the
// server has tokens, and shows only that token's models; a server that has TLS takes none in clear
// from another machine. Without tokens, an exposed port asks for what the gRPC port does: a
// client's certificate, or nothing.
HttpResponse AnswerAdmin(const HttpRequest& request, const AdminPages& pages,
                         const Security& security, bool exposed);

}  // namespace stepwell::server
