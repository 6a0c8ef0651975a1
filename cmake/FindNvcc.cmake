# Sets MEGAMOE_NVCC to a compiler for the kernels, or leaves it empty, as MEGAMOE_CUDA allows.
set(least_nvcc 12.8)
set(MEGAMOE_GPU_FILES "/dev/nvidia[0-9]*;/dev/dxg" CACHE STRING "Patterns of the files that show a machine to have a GPU")

if(MEGAMOE_CUDA STREQUAL OFF)
  message(NOTICE "megamoe: MEGAMOE_CUDA is OFF, so only the CPU back end is built")
  set(MEGAMOE_NVCC "")
  return()
endif()

function(check_nvcc is_usable path)
  execute_process(COMMAND ${path} --version OUTPUT_VARIABLE text ERROR_QUIET)
  string(REGEX MATCH "release ([0-9.]+)" text "${text}")
  if(NOT text OR CMAKE_MATCH_1 VERSION_LESS least_nvcc)
    set(${is_usable} FALSE PARENT_SCOPE)
    set_property(GLOBAL APPEND_STRING PROPERTY passed_over " ${path} has version '${CMAKE_MATCH_1}'.")
  endif()
endfunction()

# Not sys.path, from which pip hides the environment's packages while it builds.
set(list_wheels [[
import glob, site, sysconfig
folders = sysconfig.get_path("platlib"), site.getusersitepackages()
print(";".join(path for folder in folders for path in glob.glob(glob.escape(folder) + "/nvidia/cu*")))
]])
execute_process(COMMAND ${Python_EXECUTABLE} -c "${list_wheels}" OUTPUT_VARIABLE wheels OUTPUT_STRIP_TRAILING_WHITESPACE)
set(MEGAMOE_TOOLKITS /usr/local/cuda CACHE STRING "Where to look for nvcc after CUDA_HOME and PATH")
find_program(MEGAMOE_NVCC nvcc HINTS ENV CUDA_HOME PATHS ${MEGAMOE_TOOLKITS} ${wheels} PATH_SUFFIXES bin
             VALIDATOR check_nvcc NO_CMAKE_SYSTEM_PATH)
if(MEGAMOE_NVCC)
  message(NOTICE "megamoe: building the kernels with ${MEGAMOE_NVCC}")
  return()
endif()

get_property(passed_over GLOBAL PROPERTY passed_over)
set(problem "nvcc ${least_nvcc} or later was not found.${passed_over}")
set(remedy "Put it on PATH, set CUDA_HOME, or run: pip install 'cuda-toolkit[nvcc,cccl]'")
file(GLOB gpus ${MEGAMOE_GPU_FILES})
if(MEGAMOE_CUDA STREQUAL ON)
  message(FATAL_ERROR "MEGAMOE_CUDA is ON but ${problem} ${remedy}")
elseif(gpus)  # Not a warning, which pip would hide.
  message(FATAL_ERROR "This machine has a GPU but ${problem} ${remedy}. MEGAMOE_CUDA=OFF builds for the CPU alone.")
endif()
message(NOTICE "megamoe: ${problem} Only the CPU back end is built.")
