#pragma once

#include "server/rpc/security.h"
#include "server/telemetry/admin_pages.h"
#include "server/telemetry/http_server.h"

namespace stepwell::server {

// Answers a request to the admin port, which is `exposed` if it is off loopback.
//
// The probes, and the series that name no model, are open to all. The rest needs a token if the
// server has tokens, and shows only that token's models; a server that has TLS takes none in clear
// from another machine. Without tokens, an exposed port asks for what the gRPC port does: a
// client's certificate, or nothing.
HttpResponse AnswerAdmin(const HttpRequest& request, const AdminPages& pages,
                         const Security& security, bool exposed);

}  // namespace stepwell::server
