// What the parts of the Python module share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backend/interface.h"
#include "formats/table.h"

namespace megamoe {

namespace py = pybind11;
using namespace py::literals;

using Address = uintptr_t;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// Ranks may be threads of one process.
constexpr py::call_guard<py::gil_scoped_release> without_gil;

void bind_formats(py::module_& m);
void bind_buffer(py::module_& m);
void bind_operands(py::module_& m);
void bind_relay(py::module_& m);
void bind_backends(py::module_& m);
void bind_failures(py::module_& m, py::class_<Rank>& ranks);
void bind_router(py::module_& m, py::class_<Backend>& backends);
void bind_training(py::module_& m, py::class_<Backend>& backends);
void bind_messages(py::module_& m, py::class_<Backend>& backends);

}  // namespace megamoe
