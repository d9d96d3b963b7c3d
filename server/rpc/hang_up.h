#pragma once

namespace stepwell::server {

// Breaks every connection that this process has accepted on `port`, so that their reads and writes
// fail. Their descriptors stay open, for their owner to close.
void HangUp(int port);

}  // namespace stepwell::server
