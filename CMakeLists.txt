cmake_minimum_required(VERSION 3.26)
project(aot_attention LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)

# The core opens libcuda at run time and links no CUDA library. Neither it nor the XLA handler is
# given Python's headers.
file(GLOB core_sources CONFIGURE_DEPENDS runtime/native/core/*.cpp)
add_library(aot_core STATIC ${core_sources})
target_include_directories(aot_core PUBLIC runtime/native)
target_link_libraries(aot_core PUBLIC ${CMAKE_DL_LIBS})

add_library(aot_xla STATIC runtime/native/xla/handler.cpp)
target_link_libraries(aot_xla PUBLIC aot_core)

file(GLOB python_sources CONFIGURE_DEPENDS runtime/native/python/*.cpp)
python_add_library(_native MODULE USE_SABI 3.10 WITH_SOABI ${python_sources})
target_link_libraries(_native PRIVATE aot_core aot_xla)
install(TARGETS _native DESTINATION aot_attention)

# pyproject.toml sets the AOT_ variables from the `kernels.*` config settings.
set(build_arguments "")
if(DEFINED AOT_CUDA)
  list(APPEND build_arguments "--cuda=${AOT_CUDA}")
endif()
if(AOT_MANIFEST)
  cmake_path(ABSOLUTE_PATH AOT_MANIFEST BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
  list(APPEND build_arguments "--manifest=${AOT_MANIFEST}")
endif()
if(NOT "${AOT_JOBS}" STREQUAL "")
  list(APPEND build_arguments "--jobs=${AOT_JOBS}")
endif()
string(REPLACE "," ";" patterns "${AOT_ONLY}")
list(TRANSFORM patterns STRIP)
list(TRANSFORM patterns PREPEND "--only=")
list(APPEND build_arguments ${patterns})
string(REPLACE "," ";" extra_archs "${AOT_EXTRA_ARCHS}")
list(TRANSFORM extra_archs STRIP)
list(TRANSFORM extra_archs PREPEND "--extra-arch=")
list(APPEND build_arguments ${extra_archs})

if(SKBUILD_STATE STREQUAL "editable")
  # The package looks for its kernels beside its source files.
  set(kernel_folder "${PROJECT_SOURCE_DIR}/runtime/aot_attention/_kernels")
else()
  set(kernel_folder "${PROJECT_BINARY_DIR}/_kernels")
  install(DIRECTORY "${kernel_folder}" DESTINATION aot_attention)
endif()

set(build_command Python::Interpreter -B -m aot_build ${build_arguments})
set(development_build "")
if(AOT_DEVELOPMENT)
  cmake_path(ABSOLUTE_PATH AOT_DEVELOPMENT BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set(development_build
      COMMAND ${build_command} --development --no-stand-ins "--output=${AOT_DEVELOPMENT}")
endif()

# This always runs: aot_build's own cache decides what to compile.
add_custom_target(
  kernels ALL
  COMMAND ${build_command} "--output=${kernel_folder}"
  ${development_build}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/build"
  COMMENT "Compiling the manifest"
  USES_TERMINAL VERBATIM
)
add_dependencies(kernels _native) # a missing host compiler or header fails before the long part
