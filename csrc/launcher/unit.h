// A unit is one file of a module: the staging kernels, or the three passes of one variant.
#pragma once

#include "ops/attention/sm90/tiling.h"
#include "launcher/driver.h"

namespace evo {

constexpr int kWidths[] = {16, 32, 64, 128};

// The portable kernels, their form for a bias that no two rows share, or Hopper's.
enum class Kind { portable, single, tma };

struct Variant {
  Family family;
  Precision precision;
  int width;
  Kind kind;

  bool tma() const { return kind == Kind::tma; }
  bool single() const { return kind == Kind::single; }
  Tiling tiling(Pass pass) const {
    return tma() ? hopper_tiling(width, pass)
                 : portable_tiling(family, precision, width, pass, single());
  }
  void write_name(char (&name)[sizeof evo_plan::unit]) const;

  bool operator==(const Variant& other) const {
    return family == other.family && precision == other.precision && width == other.width &&
           kind == other.kind;
  }
};

enum StagingKernel { kStage, kGatherDbias };

// What an evo_unit holds.
struct __attribute__((may_alias)) Unit {
  int device;
  Handle context;     // the primary one
  Handle kernels[3];  // by Pass, or by StagingKernel
  Variant variant;
  bool staging;
  bool starts_early;  // while the kernel before is still running
  int multiprocessors;
};
static_assert(sizeof(Unit) <= sizeof(evo_unit), "the caller's storage is too small");

}  // namespace evo
