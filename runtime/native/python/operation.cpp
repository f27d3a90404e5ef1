#include "python/operation.h"

#include <unordered_map>

#include "core/failure.h"

namespace aot {

const Operation& Operation::of(PyObject* operation) {
  static auto& operations = *new std::unordered_map<PyObject*, Operation>;
  if (auto found = operations.find(operation); found != operations.end()) return found->second;

  Ref description = call(hooks.describe_operation, operation);
  Operation result;
  result.object = operation;
  PyObject *arrays, *options, *scalars;
  parse(description.get(), "O!O!O!", &PyTuple_Type, &arrays, &PyTuple_Type, &options, &PyTuple_Type,
        &scalars);
  for_each_item(arrays, [&](PyObject* array) {
    PyObject* name;
    int is_written, may_be_number;
    unsigned long long may_alias;
    parse(array, "UppK", &name, &is_written, &may_be_number, &may_alias);
    result.arrays.push_back({name, is_written != 0, may_be_number != 0, may_alias});
  });
  for_each_item(options, [&](PyObject* option) {
    PyObject* name;
    int is_hint;
    parse(option, "Up", &name, &is_hint);
    result.options.push_back({name, is_hint != 0});
  });
  for_each_item(scalars, [&](PyObject* scalar) {
    PyObject* name;
    int array, is_integer;
    long long least, most;
    parse(scalar, "UipLL", &name, &array, &is_integer, &least, &most);
    result.scalars.push_back({name, array, is_integer != 0, least, most});
  });
  if (result.arrays.empty() || result.arrays.size() > kMaxArrays ||
      result.options.size() > kMaxOptions || result.scalars.size() > kMaxScalars) {
    fail(Failure::kInternal, "an operation has no arrays, or too many parameters");
  }
  Py_INCREF(operation);
  description.release();
  return operations.try_emplace(operation, std::move(result)).first->second;
}

Prepared::Prepared(PyObject* description, int device) {
  PyObject *encoded, *allocation_tuple, *result_tuple;
  parse(description, "SO!O!", &encoded, &PyTuple_Type, &allocation_tuple, &PyTuple_Type,
        &result_tuple);
  without_gil([&, bytes = as_bytes(encoded)] { program.emplace(bytes, device); });
  if (program->buffers() > kMaxBuffers || program->scalars() > kMaxScalars) {
    fail(Failure::kInternal, "a plan has too many buffers or scalars");
  }
  auto as_buffer = [&](PyObject* number) {
    size_t buffer = as_unsigned(number);
    if (buffer >= program->buffers()) fail(Failure::kInternal, "a plan names a wrong buffer");
    return buffer;
  };
  for_each_item(allocation_tuple, [&](PyObject* allocation) {
    PyObject *buffer, *name, *on_stream, *on_current, *layout;
    parse(allocation, "OUOOO!", &buffer, &name, &on_stream, &on_current, &PyTuple_Type, &layout);
    allocations.push_back({as_buffer(buffer), Ref::share(name), Ref::share(on_stream),
                           Ref::share(on_current), Ref::share(layout)});
  });
  for_each_item(result_tuple, [&](PyObject* buffer) { results.push_back(as_buffer(buffer)); });
}

}  // namespace aot
