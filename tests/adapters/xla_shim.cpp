// Lets XLA's CPU backend call the real handler: it has a stream, and its buffers are "on the GPU".
#include <mutex>
#include <vector>

#include "c_api.h"

extern "C" {

XLA_FFI_Handler* real_handler;
void* (*map_buffer)(void* data, int dtype, int64_t elements);
void (*unmap_buffers)();

XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return real_handler(frame);
  static std::mutex mutex;  // each CPU device has a thread
  std::lock_guard lock(mutex);
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](auto* args) -> XLA_FFI_Error* {
    args->stream = nullptr;
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](auto* args) -> XLA_FFI_Error* {
    args->device_ordinal = 0;
    return nullptr;
  };

  const int64_t operands = frame->args.size, count = operands + frame->rets.size;
  std::vector<XLA_FFI_Buffer> buffers(count);
  std::vector<void*> pointers(count);
  for (int64_t i = 0; i < count; ++i) {
    void* given = i < operands ? frame->args.args[i] : frame->rets.rets[i - operands];
    XLA_FFI_Buffer& buffer = buffers[i] = *static_cast<XLA_FFI_Buffer*>(given);
    int64_t elements = 1;
    for (int64_t axis = 0; axis < buffer.rank; ++axis) elements *= buffer.dims[axis];
    buffer.data = map_buffer(buffer.data, buffer.dtype, elements);
    pointers[i] = &buffer;
  }
  XLA_FFI_CallFrame moved = *frame;
  moved.api = &api;
  moved.args.args = pointers.data();
  moved.rets.rets = pointers.data() + operands;
  XLA_FFI_Error* error = real_handler(&moved);
  unmap_buffers();
  return error;
}
}
