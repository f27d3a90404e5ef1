#include "python/signature.h"

#include <algorithm>
#include <cstring>

namespace aot {

void Signature::add_kind(const Layout& layout) {
  add(uint64_t{pack_dtype(layout.dtype)} << 32 | layout.rank << 8 | layout.address % 16);
}

void Signature::add_sizes(const Layout& layout) {
  for (int axis = 0; axis < layout.rank; ++axis) {
    add(layout.shape[axis]);
    add(layout.strides[axis]);
  }
}

// A singleton is its address. Anything else starts with its exact type, so 1, 1.0 and True differ.
void Signature::add_option(PyObject* value) {
  if (value == Py_None || value == Py_False || value == Py_True) return add(value);
  add(Py_TYPE(value));
  if (PyUnicode_CheckExact(value)) {
    add_text(value);
  } else if (PyLong_CheckExact(value)) {
    int overflow;
    add(PyLong_AsLongLongAndOverflow(value, &overflow));
    if (overflow) is_complete_ = false;
  } else if (PyFloat_CheckExact(value)) {
    double number = PyFloat_AsDouble(value);
    uint64_t bits;
    std::memcpy(&bits, &number, sizeof bits);
    add(bits);
  } else if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
    Ref items(PySequence_Tuple(value));
    Py_ssize_t size = PyTuple_Size(items.get());
    add(size);
    // A list that holds itself ends here too, when the key is full.
    for (Py_ssize_t i = 0; i < size && is_complete_; ++i) add_option(item(items.get(), i));
  } else if (producer_of(value).role == Producer::kNumber) {
    add_text(Ref(PyObject_Repr(value)).get());
  } else {
    is_complete_ = false;
  }
}

void Signature::add_text(PyObject* string) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(string, &size);
  if (!text) {  // a lone surrogate
    PyErr_Clear();
    is_complete_ = false;
    return;
  }
  add(size);
  for (Py_ssize_t start = 0; start < size && is_complete_; start += 8) {
    uint64_t word = 0;
    std::memcpy(&word, text + start, std::min<Py_ssize_t>(8, size - start));
    add(word);
  }
}

}  // namespace aot
