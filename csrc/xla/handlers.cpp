// What XLA calls. Each finds the program that the call's key names, and runs it on XLA's stream.
#include <stdlib.h>

#include "xla/ffi.h"
#include "xla/programs.h"

namespace evo::xla {
namespace {

// XLA accepts an old version for only a year, so we claim its own. What we read has never moved.
void describe(const Api* api, MetadataQuery& query) {
  Version& version = query.answer->version;
  version = {{sizeof version, nullptr}, api ? api->version.major : 0, api ? api->version.minor : 1};
  query.answer->traits = kCanBeCaptured;
}

int execute(const CallFrame& frame, Handle stream, evo_error* error) {
  const Attributes& attributes = frame.attributes;
  if (attributes.count != 1 || attributes.kinds[0] != kTextAttribute) {
    return fail(error, EVO_BAD_PROBLEM, "the call has no key");
  }
  const Text& key = *static_cast<const Text*>(attributes.values[0]);
  const Program* program;
  EVO_TRY(find(key.characters, key.length, &program, error));
  const int64_t operands = frame.operands.count;
  if (operands + frame.results.count != program->buffers) {
    return fail(error, EVO_BAD_PROBLEM, "the call has other buffers than its program");
  }
  void* buffers[kMaxBuffers];
  for (int i = 0; i < program->buffers; ++i) {
    buffers[i] = (i < operands ? frame.operands.items[i] : frame.results.items[i - operands])->data;
  }
  return run(*program, stream, buffers, error);
}

struct Message {
  explicit Message(const evo_error& error) {
    snprintf(text, sizeof text, "evoformer cannot run a compiled call: %s.", error.message);
  }
  char text[sizeof evo_error::message + 64];
};

}  // namespace
}  // namespace evo::xla

using namespace evo::xla;

extern "C" EVO_API Error* evo_xla_handler(CallFrame* frame) {
  if (Extension* query = frame->header.extension; query && query->kind == kMetadataQuery) {
    describe(frame->api, *reinterpret_cast<MetadataQuery*>(query));
    return nullptr;
  }
  StreamQuery query{{sizeof query, nullptr}, frame->context, nullptr};
  if (Error* refusal = frame->api->get_stream(&query)) return refusal;
  evo_error error;
  if (execute(*frame, query.stream, &error) == EVO_OK) return nullptr;
  const Message message(error);
  NewError refusal{{sizeof refusal, nullptr}, message.text, kInternalError};
  return frame->api->make_error(&refusal);
}

// For jaxlib before 0.4.33. Its way to fail is a C++ object whose layout depends on how it was
// built, and to return would leave the results unwritten. So a failure ends the process.
extern "C" EVO_API void evo_xla_legacy_handler(void* stream, void** buffers, const char* key,
                                               size_t length) {
  evo_error error;
  const Program* program;
  if (find(key, length, &program, &error) || run(*program, stream, buffers, &error)) {
    fprintf(stderr, "%s\n", Message(error).text);
    abort();
  }
}
