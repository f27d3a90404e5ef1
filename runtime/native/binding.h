// Matches a public function's arguments to its operation. aot_attention/_binding.py says why.
#pragma once

#include "python.h"

namespace aot {

// The module's functions. _native.pyi documents them.
Ref make_binding(PyObject* arguments);
Ref run_bound(PyObject* binding, PyObject* positional, PyObject* keywords);

}  // namespace aot
