// The path of one call: read the arrays, find the plan, allocate, launch.
#pragma once

#include "python.h"

namespace aot {

// (operation, arrays, options, scalars, stream)
Ref run_call(PyObject* const* arguments);

void forget_plans();
size_t cached_plans();

}  // namespace aot
