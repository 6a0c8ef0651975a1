// A call's threads. All are started before any has work, since one that is missing would leave the rest waiting.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <span>
#include <stdexcept>
#include <thread>
#include <vector>

namespace megamoe::cpu {

template <class Work>
std::exception_ptr attempt(const Work& work) {
  try {
    work();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

// Waits for one piece of work.
class SpareThread {
 public:
  SpareThread() try : thread_([this] { run(); }) {
  } catch (const std::system_error& error) {
    throw std::runtime_error(std::string("megamoe could not start a thread (") + error.what() +
                             "); use a smaller num_sms, or raise the process's limits on threads and memory");
  }
  ~SpareThread() {
    if (!work_) start([] {});
  }

  void start(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    work_ = std::move(work);
    started_.notify_one();
  }

  std::exception_ptr join() {
    thread_.join();
    return error_;
  }

 private:
  void run() {
    std::unique_lock lock(mutex_);
    started_.wait(lock, [&] { return bool(work_); });
    lock.unlock();
    error_ = attempt(work_);
  }

  std::mutex mutex_;
  std::condition_variable started_;
  std::function<void()> work_;
  std::exception_ptr error_;
  std::jthread thread_;
};

// Runs work(0) here and the rest on `threads`. Once all have ended, it throws the first of their exceptions.
template <class Work>
void run_on(std::span<SpareThread> threads, Work work) {
  for (size_t i = 0; i < threads.size(); ++i) threads[i].start([&work, i] { work(int(i) + 1); });
  std::exception_ptr first = attempt([&] { work(0); });
  for (SpareThread& thread : threads)
    if (const std::exception_ptr error = thread.join(); !first) first = error;
  if (first) std::rethrow_exception(first);
}

template <class Work>
void run_threads(int count, Work work) {
  std::vector<SpareThread> threads(count - 1);
  run_on(threads, work);
}

}  // namespace megamoe::cpu
