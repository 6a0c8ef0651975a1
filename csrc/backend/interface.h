// The interface that a back end implements.
#pragma once

#include "collective/calls.h"
#include "core/calls.h"
#include "router/call.h"
#include "training/calls.h"

namespace megamoe {

// A GPU back end queues each operation on its stream; the CPU's returns when it is done.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual void pack(const PackCall&) const = 0;
  virtual void route(const router::Call&) const = 0;
  virtual void map_experts(const MapCall&) const = 0;
  virtual void place_experts(const PlaceCall&) const = 0;
  // Before a call that competes with another buffer's for the SMs: see kernels/turns.h.
  virtual void take_turn() const {}
  virtual void handshake(const Rank&, const HandshakeCall&) const = 0;
  virtual void fused(const Rank&, const FusedCall&) const = 0;
  virtual void dispatch(const Rank&, const DispatchCall&) const = 0;
  virtual void stage(const StageCall&) const = 0;
  virtual void gemm(const GemmCall&) const = 0;
  virtual void swiglu(const SwigluCall&) const = 0;
  virtual void combine(const Rank&, const CombineCall&) const = 0;
  virtual void activation_gradient(const training::ActivationGradientCall&) const = 0;
  virtual void weight_gradient(const training::WeightGradientCall&) const = 0;

  virtual void plan(const PlanCall&) const = 0;
  virtual void write_lines(const WriteLinesCall&) const = 0;
  virtual void read_lines(const ReadLinesCall&) const = 0;
  virtual void reply(const ReplyCall&) const = 0;
  virtual void sum_replies(const SumRepliesCall&) const = 0;
  virtual void count(const CountCall&) const = 0;
  virtual void fill_nan_if(const FillNanCall&) const = 0;
};

}  // namespace megamoe
