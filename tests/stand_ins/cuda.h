// Stands for the driver: a thread has at most one current context, and each GPU's is made when it is first selected.
#pragma once

#include <set>

using CUcontext = const int*;  // to its GPU's number

inline std::set<int> gpus_with_context;
inline CUcontext current_context = nullptr;

inline int cuCtxGetCurrent(CUcontext* context) { return *context = current_context, 0; }
inline int cuCtxSetCurrent(CUcontext context) { return current_context = context, 0; }
