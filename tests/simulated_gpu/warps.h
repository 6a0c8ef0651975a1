// Runs a block of a kernel on one CPU thread, with a coroutine for each of its threads.
//
// A warp runs as far as it can before the next one starts, so a missing barrier between warps changes the result.
// Likewise a lane, between two instructions that the warp runs together.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simulated {

constexpr int kLanes = 32;

inline void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

class Block {
 public:
  // `reversed` starts from the last warp, and within a warp from the last lane.
  void run(unsigned num_threads, bool reversed, std::function<void()> kernel) {
    kernel_ = kernel, error_ = nullptr;
    threads_.resize(std::max<size_t>(threads_.size(), num_threads));
    for (unsigned t = 0; t < num_threads; ++t) start(threads_[t]);
    const auto index = [&](unsigned position) { return reversed ? num_threads - 1 - position : position; };
    for (bool is_running = true; is_running;) {
      is_running = false;
      for (unsigned first = 0; first < num_threads; first += kLanes) {
        Stop stop;
        do {
          for (unsigned position = first; position < first + kLanes; ++position) resume(index(position));
          stop = threads_[index(first)].stop;
          for (unsigned position = first; position < first + kLanes; ++position)
            require(threads_[index(position)].stop == stop, "a warp's lanes must meet");
        } while (stop == Stop::kWarp);
        is_running |= stop == Stop::kBlock;
      }
    }
  }

  void sync_block() { pause(Stop::kBlock); }

  // Every lane's value.
  template <class T>
  std::array<T, kLanes> gather(const T& value) {
    static_assert(sizeof(T) <= sizeof(Thread::offers[0]));
    const int turn = threads_[threadIdx.x].turn ^= 1;  // A lane may make its next offer before another reads this one.
    memcpy(threads_[threadIdx.x].offers[turn], &value, sizeof(T));
    pause(Stop::kWarp);
    std::array<T, kLanes> values;
    for (int lane = 0; lane < kLanes; ++lane)
      memcpy(&values[lane], threads_[threadIdx.x / kLanes * kLanes + lane].offers[turn], sizeof(T));
    return values;
  }

  static Block& current() {
    static Block block;
    return block;
  }

 private:
  enum class Stop { kWarp, kBlock, kEnd };
  static constexpr size_t kStackBytes = 128 << 10;

  struct Thread {
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[kStackBytes]};
    Stop stop;
    int turn;
    char offers[2][32];
  };

  void start(Thread& thread) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, kStackBytes};
    thread.stop = Stop::kBlock, thread.turn = 0;
    makecontext(&thread.context, [] { current().run_thread(); }, 0);
  }

  void run_thread() {
    try {
      kernel_();
    } catch (...) {
      error_ = std::current_exception();
    }
    pause(Stop::kEnd);
  }

  void resume(unsigned thread) {
    threadIdx.x = thread;
    if (threads_[thread].stop != Stop::kEnd) swapcontext(&scheduler_, &threads_[thread].context);
    if (error_) std::rethrow_exception(error_);
  }

  void pause(Stop stop) {
    threads_[threadIdx.x].stop = stop;
    swapcontext(&threads_[threadIdx.x].context, &scheduler_);
  }

  std::vector<Thread> threads_;
  std::function<void()> kernel_;
  std::exception_ptr error_;
  ucontext_t scheduler_;
};

}  // namespace simulated
