// Lists what a launcher was built to, for the Python side to compare with its own mirror.
// A structure goes by the name of its Python class.
#pragma once

#include "include/evoformer.h"

#define EVO_CONSTANT(name) {#name, name}
#define EVO_STRUCT(type) {"sizeof(" #type ")", sizeof(type)}
#define EVO_FIELD(type, field)                                  \
  {"offsetof(" #type ", " #field ")", offsetof(type, field)}, { \
    "sizeof(" #type "::" #field ")", sizeof(type::field)        \
  }
#define EVO_END_OF_FACTS {nullptr, 0}

// Names a step's operands, in order. Named<T> has a T for each, and Operands their addresses.
#define EVO_OPERANDS(...)        \
  template <class T>             \
  struct Named {                 \
    T __VA_ARGS__;               \
  };                             \
  using Operands = Named<void*>; \
  constexpr evo_fact kOperandsFact { "Operands(" #__VA_ARGS__ ")", sizeof(Operands) }
