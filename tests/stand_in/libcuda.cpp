// The stand-in's libcuda.so.1: each exported function hands its arguments to Python.
#include <cstdint>

// From the interpreter that loads this library.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
}

using Word = uint64_t;
using Handler = int (*)(char const* symbol, Word const* arguments);

static Handler handler = nullptr;

extern "C" void stand_in_attach(Handler to) { handler = to; }

static int forward(char const* symbol, Word const* arguments) {
  if (!handler) return 0;  // the interpreter is shutting down, and frees are all that is left
  // A caller may clean up while an exception is pending, which Python code must not see.
  void *type, *value, *traceback;
  int const state = PyGILState_Ensure();
  PyErr_Fetch(&type, &value, &traceback);
  int const status = handler(symbol, arguments);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(state);
  return status;
}

// Every argument is an integer or a pointer, so one signature serves. Surplus words are garbage.
#define ENTRY(symbol)                                                                           \
  extern "C" int symbol(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, \
                        Word j, Word k, Word l) {                                               \
    Word const arguments[] = {a, b, c, d, e, f, g, h, i, j, k, l};                              \
    return forward(#symbol, arguments);                                                         \
  }
#include "entries.inc"
