# The extension itself. The project's CMakeLists.txt builds this one in a way that may fail.
cmake_minimum_required(VERSION 3.19)
project(paceline_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

function(locate_package name)
  if(NOT ${name}_FOLDER)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(next(iter(u.find_spec('${name}').submodule_search_locations)))"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    set(${name}_FOLDER "${folder}" PARENT_SCOPE)
  endif()
endfunction()
locate_package(mlx)
locate_package(nanobind)
include("${nanobind_FOLDER}/cmake/nanobind-config.cmake")

# Results must not depend on which multiplications the compiler chooses to fuse.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-strict-aliasing)

add_library(core OBJECT attention.cpp cache.cpp delta.cpp device.cpp feed_forward.cpp gemm.cpp matrix.cpp pool.cpp
                        learning.cpp packing.cpp projection.cpp sampling.cpp)
nanobind_add_module(_native NB_STATIC NB_DOMAIN mlx binding/blocks.cpp binding/graph.cpp binding/operations.cpp
                    binding/rounding.cpp binding/training.cpp)
# One unit each, because parsing the headers is most of the build.
set_target_properties(core _native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(_native SYSTEM PRIVATE "${mlx_FOLDER}/include")
target_link_libraries(_native PRIVATE core Threads::Threads "${mlx_FOLDER}/lib/libmlx.so")
# Importing mlx.core loads libmlx first, so no path to it is recorded.
set_target_properties(_native PROPERTIES SKIP_BUILD_RPATH ON)

function(add_instruction_set name)
  add_library(${name} OBJECT isa/table.cpp)
  target_compile_definitions(${name} PRIVATE ISA=${name} ISA_${name})
  target_compile_options(${name} PRIVATE -O2 ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(wide -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprfchw -mtune=skylake)
  add_instruction_set(avx512bw ${wide})
  add_instruction_set(avx512vnni ${wide} -mavx512vnni)
  add_instruction_set(avx512 ${wide} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
