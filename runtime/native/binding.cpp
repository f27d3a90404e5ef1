#include "binding.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "call.h"
#include "failure.h"

namespace aot {
namespace {

constexpr size_t kMaxParameters = 64;  // a bit for each

struct Binding {
  Ref description;  // owns all the objects below
  PyObject *function, *operation;
  PyObject* places;  // a dict from a parameter's name to its index
  Py_ssize_t most_positional;
  unsigned long long required;
  std::vector<PyObject*> defaults;
  std::vector<size_t> sources;  // the parameter behind each of the call's values

  // False if Python would refuse the call.
  bool match(PyObject* positional, PyObject* keywords, PyObject** parameters) const {
    Py_ssize_t count = PyTuple_Size(positional);
    if (count < 0) throw PythonError{};
    if (count > most_positional) return false;
    std::copy(defaults.begin(), defaults.end(), parameters);
    for (Py_ssize_t i = 0; i < count; ++i) parameters[i] = item(positional, i);
    uint64_t given = (uint64_t{1} << count) - 1;
    PyObject *name, *value;
    for (Py_ssize_t cursor = 0; PyDict_Next(keywords, &cursor, &name, &value);) {
      PyObject* place = PyDict_GetItem(places, name);
      if (!place) return false;
      size_t index = as_unsigned(place);
      if (given >> index & 1) return false;
      given |= uint64_t{1} << index;
      parameters[index] = value;
    }
    return !(required & ~given);
  }
};

Binding* binding_in(PyObject* capsule) {
  return static_cast<Binding*>(PyCapsule_GetPointer(capsule, nullptr));
}

}  // namespace

Ref make_binding(PyObject* arguments) {
  auto binding = std::make_unique<Binding>();
  binding->description = Ref::share(arguments);
  PyObject *defaults, *sources;
  parse(arguments, "OOO!nKO!O!", &binding->function, &binding->operation, &PyDict_Type,
        &binding->places, &binding->most_positional, &binding->required, &PyTuple_Type, &defaults,
        &PyTuple_Type, &sources);
  for_each_item(defaults, [&](PyObject* value) { binding->defaults.push_back(value); });
  for_each_item(sources, [&](PyObject* index) { binding->sources.push_back(as_unsigned(index)); });
  if (binding->defaults.size() >= kMaxParameters ||
      binding->sources.size() != Operation::of(binding->operation).values() + 1) {
    fail(Failure::kInternal, "a function does not line up with its operation's names");
  }
  Ref capsule(PyCapsule_New(binding.get(), nullptr, [](PyObject* own) { delete binding_in(own); }));
  binding.release();
  return capsule;
}

Ref run_bound(PyObject* capsule, PyObject* positional, PyObject* keywords) {
  const Binding* binding = binding_in(capsule);
  if (!binding) throw PythonError{};
  PyObject* parameters[kMaxParameters];
  if (!binding->match(positional, keywords, parameters)) {
    return Ref(PyObject_Call(binding->function, positional, keywords));  // for its TypeError
  }
  PyObject* values[kMaxValues + 1];
  std::transform(binding->sources.begin(), binding->sources.end(), values,
                 [&](size_t source) { return parameters[source]; });
  return run_call(binding->operation, values);
}

}  // namespace aot
