// The CPU back end: the GPU's layouts, schedule and protocol, on threads.
#pragma once

#include "backend/interface.h"

namespace megamoe::cpu {

class CpuBackend final : public Backend {
 public:
  void pack(const PackCall&) const override;
  void route(const router::Call&) const override;
  void map_experts(const MapCall&) const override;
  void place_experts(const PlaceCall&) const override;
  void handshake(const Rank&, const HandshakeCall&) const override;
  void fused(const Rank&, const FusedCall&) const override;
  void dispatch(const Rank&, const DispatchCall&) const override;
  void stage(const StageCall&) const override;
  void gemm(const GemmCall&) const override;
  void swiglu(const SwigluCall&) const override;
  void combine(const Rank&, const CombineCall&) const override;
  void activation_gradient(const training::ActivationGradientCall&) const override;
  void weight_gradient(const training::WeightGradientCall&) const override;

  void plan(const PlanCall&) const override;
  void write_lines(const WriteLinesCall&) const override;
  void read_lines(const ReadLinesCall&) const override;
  void reply(const ReplyCall&) const override;
  void sum_replies(const SumRepliesCall&) const override;
  void count(const CountCall&) const override;
  void fill_nan_if(const FillNanCall&) const override;
};

}  // namespace megamoe::cpu
