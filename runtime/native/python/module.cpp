// aot_attention._native. _native.pyi documents its functions.
#include "python/python.h"

#include <cstring>
#include <exception>

#include "python/arrays.h"
#include "python/binding.h"
#include "python/call.h"
#include "python/families.h"
#include "core/failure.h"
#include "core/kernels.h"
#include "xla/handler.h"

namespace aot {
namespace {

PyObject* error_classes[4];  // by Failure::Kind

template <typename Body>
PyObject* translating_errors(Body body) {
  try {
    return body().release();
  } catch (const PythonError&) {
  } catch (const Failure& failure) {
    PyErr_Format(error_classes[failure.kind], "%s", failure.message.c_str());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_Format(error_classes[Failure::kInternal], "%s", error.what());
  }
  return nullptr;
}

template <Ref (*function)(PyObject*)>
PyObject* exposed(PyObject*, PyObject* arguments) {
  return translating_errors([=] { return function(arguments); });
}

PyObject* run(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return translating_errors([=] {
    if (count != 5 || !hooks.prepare) fail(Failure::kInternal, "run takes five arguments");
    return run_tuples(arguments);
  });
}

PyObject* run_with_binding(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return translating_errors([=] {
    if (count != 3) fail(Failure::kInternal, "run_bound takes three arguments");
    return run_bound(arguments[0], arguments[1], arguments[2]);
  });
}

PyCFunction as_method(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
}

Ref none() { return Ref::share(Py_None); }
Ref integer(long long value) { return Ref(PyLong_FromLongLong(value)); }

int parse_device(PyObject* arguments) {
  int device;
  parse(arguments, "i", &device);
  return device;
}

Digest as_digest(PyObject* bytes) {
  Digest digest;
  std::string_view given = as_bytes(bytes);
  if (given.size() != digest.size()) fail(Failure::kInternal, "a SHA-256 digest has 32 bytes");
  std::memcpy(digest.data(), given.data(), digest.size());
  return digest;
}

namespace api {

Ref connect(PyObject* arguments) {
  parse(arguments, "OOOOOO", &hooks.describe_operation, &hooks.describe_type, &hooks.check_scalar,
        &hooks.check_hint, &hooks.stream_handle, &hooks.prepare);
  Py_INCREF(arguments);
  return none();
}

Ref connect_xla(PyObject* arguments) {
  parse(arguments, "O", &hooks.run_through_xla);
  Py_INCREF(arguments);
  return none();
}

Ref forget_plans(PyObject*) {
  aot::forget_plans();
  return none();
}

Ref cached_plans(PyObject*) { return integer(aot::cached_plans()); }
Ref driver_version(PyObject*) { return integer(aot::driver_version()); }
Ref device_count(PyObject*) { return integer(aot::device_count()); }
Ref current_device(PyObject*) { return integer(aot::current_device()); }

Ref device_facts(PyObject* arguments) {
  DeviceFacts facts = aot::device_facts(parse_device(arguments));
  return Ref(Py_BuildValue("siiiii", facts.name.c_str(), facts.major, facts.minor,
                           facts.multiprocessors, facts.shared_bytes, facts.l2_bytes));
}

Ref push_context(PyObject* arguments) {
  int device, primary;
  parse(arguments, "ip", &device, &primary);
  Context wanted = primary ? Context::kPrimary : Context::kCallers;
  return Ref(PyBool_FromLong(enter_context(device, wanted).pushed));
}

Ref pop_context(PyObject*) {
  aot::pop_context();
  return none();
}

Ref is_capturing(PyObject* arguments) {
  int device;
  unsigned long long stream;
  parse(arguments, "iK", &device, &stream);
  return Ref(PyBool_FromLong(aot::is_capturing(device, reinterpret_cast<Handle>(stream))));
}

Ref register_cubin(PyObject* arguments) {
  PyObject *digest_bytes, *image;
  const char *name, *symbol;
  parse(arguments, "SssS", &digest_bytes, &name, &symbol, &image);
  Digest digest = as_digest(digest_bytes);
  Cubin cubin{name, symbol, std::string(as_bytes(image))};
  without_gil([&] { aot::register_cubin(digest, std::move(cubin)); });
  return none();
}

Ref load_function(PyObject* arguments) {
  PyObject* digest_bytes;
  int device;
  unsigned shared_bytes;
  parse(arguments, "SiI", &digest_bytes, &device, &shared_bytes);
  Digest digest = as_digest(digest_bytes);
  without_gil([&] { aot::load_function(digest, device, shared_bytes); });
  return none();
}

Ref xla_handler(PyObject*) {
  return Ref(PyCapsule_New(reinterpret_cast<void*>(aot::xla_handler), nullptr, nullptr));
}

using aot::describe_capsule;
using aot::export_array;
using aot::make_binding;
using aot::match_arguments;
using aot::replay_template;
using aot::retype_capsule;

}  // namespace api

#define EXPOSE(name) {#name, exposed<api::name>, METH_VARARGS, nullptr}
PyMethodDef methods[] = {
    {"run", as_method(run), METH_FASTCALL, nullptr},
    {"run_bound", as_method(run_with_binding), METH_FASTCALL, nullptr},
    EXPOSE(make_binding),
    EXPOSE(match_arguments),
    EXPOSE(connect),
    EXPOSE(connect_xla),
    EXPOSE(forget_plans),
    EXPOSE(cached_plans),
    EXPOSE(replay_template),
    EXPOSE(driver_version),
    EXPOSE(device_count),
    EXPOSE(current_device),
    EXPOSE(device_facts),
    EXPOSE(push_context),
    EXPOSE(pop_context),
    EXPOSE(is_capturing),
    EXPOSE(register_cubin),
    EXPOSE(load_function),
    EXPOSE(xla_handler),
    EXPOSE(export_array),
    EXPOSE(describe_capsule),
    EXPOSE(retype_capsule),
    {},
};
#undef EXPOSE

PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "aot_attention._native",
                          nullptr,
                          -1,
                          methods,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

Ref create_module() {
  Ref errors(PyImport_ImportModule("aot_attention._errors"));
  PyObject** next = error_classes;
  for (const char* name : {"Error", "InvalidArgument", "Unsupported", "DriverError"}) {
    *next++ = attribute(errors.get(), name).release();
  }
  hooks.cannot_allocate = attribute(errors.get(), "_CannotAllocate").release();
  return Ref(PyModule_Create(&definition));
}

}  // namespace
}  // namespace aot

PyMODINIT_FUNC PyInit__native() { return aot::translating_errors(aot::create_module); }
