// Holds one output to its reference. validate/compare.py has the same rules, and one table tests both.
#pragma once

#include <optional>
#include <string>

#include "manifest.h"

namespace edgeship {

struct Comparison {
  double max_abs_error;  // infinite where it has no meaning
  std::optional<std::string> failure;
};

Comparison Compare(const Tensor& got, const Tensor& want, const Check& check);

}  // namespace edgeship
