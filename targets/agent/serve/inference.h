// The Open Inference Protocol's infer call, with its extension for binary tensor data.
#pragma once

#include <functional>

#include "../signature.h"
#include "messages.h"

namespace edgeship {

// A bundle is one version of its model, and this is the protocol's name for it.
inline constexpr char kModelVersion[] = "1";

using RunModel = std::function<NamedTensors(const NamedTensors&)>;

// Any failure is in the response. `spares` keeps a call's inputs, whose memory the next call may take.
Response Infer(const Request& request, const std::string& model, const Signature& signature,
               const RunModel& run, NamedTensors& spares);

}  // namespace edgeship
