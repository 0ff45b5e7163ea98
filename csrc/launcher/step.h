// Joins the host code of one kind of step to the launcher. In `namespace evo::NAME`, it declares:
//
//   struct Problem;     everything about the step but its addresses
//   EVO_OPERANDS(...);  the names of those addresses; see facts.h
//   struct Plan;        what make_plan leaves for run; plain data
//   int make_plan(const Problem&, Planner&, Plan*);
//   int run(const Plan&, const Operands&, const Queue&);
//   const evo_fact kFacts[];    the layout of Problem, and kOperandsFact
//
// EVO_DEFINE_STEP(NAME) then exports evo_plan_NAME and evo_facts_NAME.
#pragma once

#include <string.h>

#include "launcher/facts.h"
#include "launcher/planner.h"
#include "launcher/queue.h"

namespace evo {

template <class Problem, class Plan, class Operands,
          int (*MakePlan)(const Problem&, Planner&, Plan*),
          int (*Run)(const Plan&, const Operands&, const Queue&)>
int plan_step(Features features, const Problem& problem, evo_plan& out, evo_error* error) {
  static_assert(sizeof(Plan) <= sizeof PlanState::own_plan && alignof(Plan) <= alignof(u64) &&
                    __is_trivially_copyable(Plan),
                "a step's plan must be plain data that fits an evo_plan");
  out = evo_plan{};
  Planner planner(features, out, error);
  Plan plan{};
  EVO_TRY(MakePlan(problem, planner, &plan));

  PlanState& state = state_of(out);
  state.features = features;
  memcpy(state.own_plan, &plan, sizeof plan);
  state.run = [](const evo_step& step, const evo_call& call, evo_error* error) {
    constexpr int kCount = sizeof(Operands) / sizeof(void*);
    void* addresses[kCount];
    for (int i = 0; i < kCount; ++i) addresses[i] = address(call, step.operands[1 + i]);
    Plan plan;
    Operands operands;
    memcpy(static_cast<void*>(&plan), state_of(*step.plan).own_plan, sizeof plan);
    memcpy(&operands, addresses, sizeof operands);
    return Run(plan, operands, Queue(step, call, error));
  };
  return EVO_OK;
}

}  // namespace evo

#define EVO_DEFINE_STEP(NAME)                                                                  \
  extern "C" EVO_API const evo_fact* evo_facts_##NAME() { return evo::NAME::kFacts; }          \
  extern "C" EVO_API int evo_plan_##NAME(uint32_t features, const evo::NAME::Problem* problem, \
                                         evo_plan* plan, evo_error* error) {                   \
    namespace own = evo::NAME;                                                                 \
    return evo::plan_step<own::Problem, own::Plan, own::Operands, own::make_plan, own::run>(   \
        {features}, *problem, *plan, error);                                                   \
  }
