"""How csrc/ is laid out, and the compilers' options."""

NVRTC_OPTIONS = ("-std=c++17", "-default-device")

ABI_HEADER = "include/evoformer.h"

LAUNCHER_OPTIONS = (
    *("-std=c++17", "-O2", "-fPIC", "-shared", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
)
# --as-needed drops the libstdc++ that a C++ driver adds unasked.
LAUNCHER_LIBRARIES = ("-Wl,--as-needed", "-ldl", "-lpthread")
