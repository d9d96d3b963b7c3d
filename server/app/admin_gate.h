#pragma once

#include "server/rpc/security.h"
#include "server/telemetry/admin_pages.h"
#include "server/telemetry/http_server.h"

namespace stepwell::server {

// Answers a request to the admin port. Probes and metrics are open to all. Any other page needs a
// token if the server has tokens, and shows only that token's models. With no tokens it is open,
// unless `closed_without_tokens`.
HttpResponse AnswerAdmin(const HttpRequest& request, const AdminPages& pages,
                         const Security& security, bool closed_without_tokens);

}  // namespace stepwell::server
