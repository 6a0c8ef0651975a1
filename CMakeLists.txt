cmake_minimum_required(VERSION 3.26)
project(megamoe LANGUAGES CXX)

set(MEGAMOE_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO to do so when nvcc is found")
if(NOT MEGAMOE_CUDA MATCHES "^(ON|OFF|AUTO)$")
  message(FATAL_ERROR "MEGAMOE_CUDA is '${MEGAMOE_CUDA}'; set it to ON, OFF or AUTO")
endif()

set(MEGAMOE_ARCHITECTURES "" CACHE STRING "Of the portable back end, such as 90;100. Empty is all that nvcc knows")
set(MEGAMOE_NVSHMEM_HOME "" CACHE STRING "Where NVSHMEM is, to build the relay between nodes")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include_directories(csrc)

find_package(Threads REQUIRED)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
add_library(megamoe_cpu STATIC ${cpu_sources})
# Fused and unfused paths must round alike, so neither compiler may contract a * b + c.
target_compile_options(megamoe_cpu PRIVATE -Wall -Wextra -ffp-contract=off)
target_link_libraries(megamoe_cpu PUBLIC Threads::Threads)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir OUTPUT_VARIABLE pybind11_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${binding_sources})
target_link_libraries(_native PRIVATE megamoe_cpu)
# PyTorch brings its own CUDA runtime, whose symbols must not mix with the one linked here.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

include(cmake/FindNvcc.cmake)
if(MEGAMOE_NVCC)
  set(CMAKE_CUDA_COMPILER ${MEGAMOE_NVCC})
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # The flags below say them: -arch=sm_90a would reject wgmma.
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  if(NOT MEGAMOE_ARCHITECTURES)
    set(MEGAMOE_ARCHITECTURES 90 100 120)
  elseif(NOT MEGAMOE_ARCHITECTURES MATCHES "^(90|100|120)([;, ](90|100|120))*$")
    message(FATAL_ERROR "MEGAMOE_ARCHITECTURES is '${MEGAMOE_ARCHITECTURES}'; list some of 90, 100 and 120")
  endif()
  string(REGEX MATCHALL "[0-9]+" architectures "${MEGAMOE_ARCHITECTURES}")
  list(JOIN architectures "," architecture_list)
  list(TRANSFORM architectures REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0" OUTPUT_VARIABLE portable_targets)

  file(GLOB wgmma_sources CONFIGURE_DEPENDS csrc/builds/wgmma*.cu)
  file(GLOB portable_sources CONFIGURE_DEPENDS csrc/builds/portable*.cu csrc/kernels/*.cu)
  set_source_files_properties(${wgmma_sources} PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS "${portable_targets}")
  add_library(megamoe_kernels STATIC ${wgmma_sources} ${portable_sources})
  target_compile_options(megamoe_kernels PRIVATE --expt-relaxed-constexpr --fmad=false -lineinfo -Xfatbin=-compress-all)
  target_compile_definitions(megamoe_kernels INTERFACE MEGAMOE_WITH_CUDA
                                                       "MEGAMOE_NVCC_VERSION=\"${CMAKE_CUDA_COMPILER_VERSION}\""
                                                       "MEGAMOE_PORTABLE_ARCHITECTURES=${architecture_list}")
  target_link_libraries(_native PRIVATE megamoe_kernels)
endif()
if(MEGAMOE_NVSHMEM_HOME)
  include(cmake/Relay.cmake)
endif()
