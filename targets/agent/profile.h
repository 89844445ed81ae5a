// Times each kernel of a model, for `edgeship profile`.
#pragma once

#include <vector>

#include "model.h"

namespace edgeship {

// For each of the calls, and each kernel in it: its milliseconds, and the elements of its result.
std::vector<double> TimeKernels(Model& model, const NamedTensors& inputs, int64_t calls);

// The milliseconds of the quickest of a few calls of the compiled `peak`.
double TimePeak(Model& model);

}  // namespace edgeship
