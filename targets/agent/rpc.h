// `agent rpc`: TVM RPC on stdin and stdout. It runs whatever its client sends, so it never gets a socket.
#pragma once

#include "model.h"

namespace edgeship {

// Ends the process as soon as the client is gone, even in the middle of a kernel.
void ExitOnHangUp();

void ServeRpc(Model& model);

}  // namespace edgeship
