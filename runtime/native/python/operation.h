// The native forms of an Operation and of a prepared call.
// aot_attention/_launch/call.py makes both.
#pragma once

#include <optional>
#include <vector>

#include "python/python.h"

#include "core/program.h"

namespace aot {

constexpr size_t kMaxArrays = 56;               // of one operation
constexpr size_t kMaxBuffers = kMaxArrays + 8;  // with results that are not parameters
constexpr size_t kMaxScalars = 16, kMaxOptions = 32;
constexpr size_t kMaxValues = kMaxArrays + kMaxOptions + kMaxScalars;
static_assert(kMaxBuffers <= 64, "a set of buffers is one 64-bit word");

struct Operation {
  struct ArrayParameter {
    PyObject* name;
    bool is_written;
    bool may_be_number;
    uint64_t may_alias;  // a bit for each array that may be the very same elements
  };
  struct ScalarParameter {
    PyObject* name;
    int array;  // the array of the same name, or -1
    bool is_integer;
    long long least, most;  // an integer in this range needs no further check
  };
  struct OptionParameter {
    PyObject* name;
    bool is_hint;  // a hint is checked on every call, and is no part of the plan's key
  };

  PyObject* object;
  std::vector<ArrayParameter> arrays;
  std::vector<ScalarParameter> scalars;
  std::vector<OptionParameter> options;

  size_t values() const { return arrays.size() + options.size() + scalars.size(); }

  // An operation is described at its first use, and is then kept for the life of the process.
  static const Operation& of(PyObject* operation);
};

struct Prepared {
  struct Allocation {
    size_t buffer;
    Ref name;
    Ref on_stream;   // (layout, stream) -> array
    Ref on_current;  // None, or (*layout) -> array: a faster way for the current stream
    Ref layout;      // (shape, strides, the framework's dtype)
  };

  Prepared() = default;
  Prepared(PyObject* description, int device);

  std::optional<Program> program;
  std::vector<Allocation> allocations;
  std::vector<size_t> results;  // buffers
};

}  // namespace aot
