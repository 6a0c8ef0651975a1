# The relay between nodes, which is built only if MEGAMOE_NVSHMEM_HOME is set.
find_library(nvshmem_device libnvshmem_device.a PATHS ${MEGAMOE_NVSHMEM_HOME}/lib NO_DEFAULT_PATH NO_CACHE)
find_library(nvshmem_host libnvshmem_host.so.3 PATHS ${MEGAMOE_NVSHMEM_HOME}/lib NO_DEFAULT_PATH NO_CACHE)
if(NOT MEGAMOE_NVCC OR NOT nvshmem_device OR NOT nvshmem_host)
  message(FATAL_ERROR "MEGAMOE_NVSHMEM_HOME is '${MEGAMOE_NVSHMEM_HOME}'; the relay needs nvcc, and a folder with "
                      "NVSHMEM's include and lib, such as nvidia/nvshmem beside PyTorch. Unset it to build without")
endif()

add_library(_relay MODULE csrc/nvshmem/relay.cu)
# Python loads NVSHMEM first, so that this finds the copy which the process uses.
set_target_properties(_relay PROPERTIES PREFIX "" CUDA_SEPARABLE_COMPILATION ON SKIP_BUILD_RPATH ON)
list(TRANSFORM architectures APPEND -real OUTPUT_VARIABLE relay_architectures)
set_target_properties(_relay PROPERTIES CUDA_ARCHITECTURES "${relay_architectures}")
target_include_directories(_relay SYSTEM PRIVATE ${MEGAMOE_NVSHMEM_HOME}/include)
target_compile_options(_relay PRIVATE --expt-relaxed-constexpr)
target_link_libraries(_relay PRIVATE ${nvshmem_device} ${nvshmem_host})
target_link_options(_relay PRIVATE $<HOST_LINK:LINKER:--exclude-libs=ALL,LINKER:--no-undefined>)
