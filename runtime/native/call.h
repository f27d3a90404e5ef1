// The path of one call: read the arrays, find the plan, allocate, launch.
#pragma once

#include "operation.h"

namespace aot {

// `values` are the operation's arrays, options and scalars, and then the stream.
Ref run_call(PyObject* operation, PyObject* const* values);

// (operation, arrays, options, scalars, stream)
Ref run_tuples(PyObject* const* arguments);

void forget_plans();
size_t cached_plans();

}  // namespace aot
