// Puts our GPU handler on XLA's CPU backend, which has no stream to give. It is compiled against
// the header of the jaxlib under test, so it also holds our own declarations to the real ones.
#include <vector>

#include "xla/ffi.h"
#include "xla/ffi/api/c_api.h"

static_assert(offsetof(evo::xla::Api, make_error) == offsetof(XLA_FFI_Api, XLA_FFI_Error_Create));
static_assert(offsetof(evo::xla::Api, get_stream) == offsetof(XLA_FFI_Api, XLA_FFI_Stream_Get));
static_assert(sizeof(evo::xla::StreamQuery) == sizeof(XLA_FFI_Stream_Get_Args));
static_assert(sizeof(evo::xla::NewError) == sizeof(XLA_FFI_Error_Create_Args));
static_assert(evo::xla::kCanBeCaptured == XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);

extern "C" {

XLA_FFI_Handler* handler;
XLA_FFI_Error* (*execute)(const char* key, size_t length, void** buffers, void* frame);
void* stream;
unsigned traits;  // that the handler claimed

XLA_FFI_Error* shim(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) {
    XLA_FFI_Error* const error = handler(frame);
    traits =
        reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata->traits;
    return error;
  }
  std::vector<void*> buffers;
  for (int i = 0; i < frame->args.size; ++i) {
    buffers.push_back(static_cast<XLA_FFI_Buffer*>(frame->args.args[i])->data);
  }
  for (int i = 0; i < frame->rets.size; ++i) {
    buffers.push_back(static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i])->data);
  }
  const auto* key = static_cast<XLA_FFI_ByteSpan*>(frame->attrs.attrs[0]);

  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* query) -> XLA_FFI_Error* {
    query->stream = stream;
    return nullptr;
  };
  XLA_FFI_CallFrame with_stream = *frame;
  with_stream.api = &api;
  return execute(key->ptr, key->len, buffers.data(), &with_stream);
}
}
