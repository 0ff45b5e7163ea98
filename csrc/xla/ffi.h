// The part of XLA's foreign function interface that we use, as jaxlib 0.4.33 and later lay it out.
// Its own header would tie a build to a few jaxlibs. Each structure stops at our last field.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace evo::xla {

struct Error;

struct Extension {
  size_t size;
  int kind;
  Extension* next;
};

// Every other structure starts with these.
struct Header {
  size_t size;
  Extension* extension;
};

struct Version {
  Header header;
  int major, minor;
};

// What XLA asks of a handler as it is registered.
constexpr int kMetadataQuery = 1;
constexpr uint32_t kCanBeCaptured = 1;
struct MetadataQuery {
  Extension base;
  struct {
    size_t size;
    Version version;
    uint32_t traits;
  }* answer;
};

constexpr int kInternalError = 13;
struct NewError {
  Header header;
  const char* message;
  int code;
};

struct StreamQuery {
  Header header;
  void* context;
  void* stream;
};

struct Api {
  Header header;
  Version version;
  void* internal;
  Error* (*make_error)(NewError*);
  void* unused[3];
  Error* (*get_stream)(StreamQuery*);
};

struct Buffer {
  Header header;
  int type;
  void* data;
};

struct Buffers {
  Header header;
  int64_t count;
  int* kinds;
  Buffer** items;
};

struct Text {
  const char* characters;
  size_t length;
};

constexpr int kTextAttribute = 4;
struct Attributes {
  Header header;
  int64_t count;
  int* kinds;
  Text** names;
  void** values;
};

struct CallFrame {
  Header header;
  const Api* api;  // null in a metadata query, before jaxlib 0.8
  void* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

}  // namespace evo::xla
