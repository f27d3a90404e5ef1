cmake_minimum_required(VERSION 3.26)
project(aot_attention LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)

# The extension opens libcuda at run time and links no CUDA library.
file(GLOB native_sources CONFIGURE_DEPENDS runtime/native/*.cpp)
python_add_library(_native MODULE USE_SABI 3.10 WITH_SOABI ${native_sources})
target_compile_features(_native PRIVATE cxx_std_17)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(_native PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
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

if(SKBUILD_STATE STREQUAL "editable")
  # The package looks for its kernels beside its source files.
  set(kernel_folder "${PROJECT_SOURCE_DIR}/runtime/aot_attention/_kernels")
else()
  set(kernel_folder "${PROJECT_BINARY_DIR}/_kernels")
  install(DIRECTORY "${kernel_folder}" DESTINATION aot_attention)
endif()

# This always runs: aot_build's own cache decides what to compile.
add_custom_target(
  kernels ALL
  COMMAND Python::Interpreter -B -m aot_build "--output=${kernel_folder}" ${build_arguments}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/build"
  COMMENT "Compiling the manifest"
  USES_TERMINAL VERBATIM
)
add_dependencies(kernels _native) # a missing host compiler or header fails before the long part
