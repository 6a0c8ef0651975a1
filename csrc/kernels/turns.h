// Makes calls on different streams start in the order in which a thread queued them, and so alike on every rank.
//
// Calls on two buffers that start in another order on another rank still end, since each leaves an SM free, but on
// that one SM they take a hundred times as long. A call waits only for the work before the last call, never for that
// call itself, whose peers may have queued the two the other way round.
#pragma once

#include "kernels/runtime.h"

namespace megamoe::kernels {

class Turns {
 public:
  Turns() { check(cudaEventCreateWithFlags(&ready_, cudaEventDisableTiming), "create an event"); }
  Turns(const Turns&) = delete;
  ~Turns() { cudaEventDestroy(ready_); }

  void take(cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    unsigned long long capture = 0;
    check(cudaStreamGetCaptureInfo(stream, &status, &capture), "query a stream");
    // A stream can wait for an event only within the capture, or the absence of one, in which it was recorded.
    const unsigned long long scope = status == cudaStreamCaptureStatusNone ? 0 : capture + 1;
    if (stream != last_stream_ && scope == last_scope_) check(cudaStreamWaitEvent(stream, ready_), "order two streams");
    check(cudaEventRecord(ready_, stream), "record an event");
    last_stream_ = stream, last_scope_ = scope;
  }

 private:
  cudaEvent_t ready_;
  cudaStream_t last_stream_ = nullptr;
  unsigned long long last_scope_ = 0;
};

}  // namespace megamoe::kernels
