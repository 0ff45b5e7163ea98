// Joins an op's host code to the launcher. In `namespace evo::NAME`, the op declares:
//
//   struct Problem;     everything about a call but its addresses
//   struct Operands;    those addresses, as void*
//   struct Plan;        what make_plan leaves for run; plain data
//   int make_plan(const Problem&, Planner&, Plan*);
//   int run(const Plan&, const Operands&, const Queue&);
//   const evo_fact kFacts[];    the layout of Problem and Operands; see facts.h
//
// EVO_DEFINE_OP(NAME) then exports evo_plan_NAME and evo_facts_NAME.
#pragma once

#include <string.h>

#include "launcher/facts.h"
#include "launcher/planner.h"
#include "launcher/queue.h"

namespace evo {

template <class Problem, class Plan, class Operands,
          int (*MakePlan)(const Problem&, Planner&, Plan*),
          int (*Run)(const Plan&, const Operands&, const Queue&)>
int plan_op(Features features, const Problem& problem, evo_plan& out, evo_error* error) {
  static_assert(sizeof(Plan) <= sizeof PlanState::op_plan && alignof(Plan) <= alignof(u64) &&
                    __is_trivially_copyable(Plan),
                "an op's plan must be plain data that fits an evo_plan");
  out = evo_plan{};
  Planner planner(features, out, error);
  Plan plan{};
  EVO_TRY(MakePlan(problem, planner, &plan));

  PlanState& state = state_of(out);
  state.features = features;
  memcpy(state.op_plan, &plan, sizeof plan);
  state.run = [](const evo_call& call, evo_error* error) {
    Plan plan;
    Operands operands;
    memcpy(static_cast<void*>(&plan), state_of(*call.plan).op_plan, sizeof plan);
    memcpy(&operands, &call + 1, sizeof operands);
    return Run(plan, operands, Queue(call, error));
  };
  return EVO_OK;
}

}  // namespace evo

#define EVO_DEFINE_OP(NAME)                                                                    \
  extern "C" EVO_API const evo_fact* evo_facts_##NAME() { return evo::NAME::kFacts; }          \
  extern "C" EVO_API int evo_plan_##NAME(uint32_t features, const evo::NAME::Problem* problem, \
                                         evo_plan* plan, evo_error* error) {                   \
    namespace op = evo::NAME;                                                                  \
    return evo::plan_op<op::Problem, op::Plan, op::Operands, op::make_plan, op::run>(          \
        {features}, *problem, *plan, error);                                                   \
  }
