# One folder is one target, made of the sources in it.

# Most of the time that a file takes goes on the headers of protobuf, gRPC and GoogleTest, so a
# target's files are compiled a batch at a time, which is about four times as quick. Names in
# anonymous namespaces must therefore differ within a folder. A Highway kernel includes itself once
# for each instruction set, and has to stand alone. So do the users of Beast, CLI11 and toml++,
# which are slow to compile, and in a batch would be compiled again whenever a neighbour is.
function(stepwell_batch_sources target)
  if(NOT STEPWELL_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    file(STRINGS ${source} alone LIMIT_COUNT 1
         REGEX "^#define HWY_TARGET_INCLUDE|^#include <(boost/beast|CLI/|toml)")
    if(alone)
      set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
  endforeach()
endfunction()

# stepwell_library(NAME [PUBLIC deps...] [PRIVATE deps...]) defines stepwell_NAME.
function(stepwell_library name)
  cmake_parse_arguments(ARG "" "" "PUBLIC;PRIVATE" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS *.cc *.h)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  add_library(stepwell_${name} STATIC ${sources})
  set_target_properties(stepwell_${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_include_directories(stepwell_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_compile_options(stepwell_${name} PRIVATE ${STEPWELL_WARNINGS})
  target_link_libraries(stepwell_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  stepwell_batch_sources(stepwell_${name})
endfunction()

# stepwell_program(NAME SOURCES files... DEPS deps...) defines bin/NAME.
function(stepwell_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE ${STEPWELL_WARNINGS})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS})
  stepwell_batch_sources(${name})
endfunction()

# stepwell_test(FOLDER [OPTIMIZED] deps...) makes one GoogleTest program of tests/FOLDER/*.cc:
# "server/optim" gives server_optim_test, and its cases carry that label in ctest. OPTIMIZED is for
# tests that take longer to run than to compile.
function(stepwell_test folder)
  cmake_parse_arguments(ARG "OPTIMIZED" "" "" ${ARGN})
  string(REPLACE "/" "_" name "${folder}_test")
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/${folder}/*.cc)
  if(NOT sources)
    return()
  endif()
  stepwell_program(${name} SOURCES ${sources}
                   DEPS ${ARG_UNPARSED_ARGUMENTS} GTest::gmock GTest::gtest_main)
  if(CMAKE_BUILD_TYPE STREQUAL Thread)
    target_link_libraries(${name} PRIVATE visible_locks)
  endif()
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_compile_definitions(${name} PRIVATE STEPWELL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  # Most test bodies gain nothing from the optimizer, and compile several times faster without it.
  # Nor is it they that UBSan is to check.
  target_compile_options(${name} PRIVATE $<$<NOT:$<BOOL:${ARG_OPTIMIZED}>>:-O0>
                         $<$<CONFIG:Sanitize>:-fno-sanitize=undefined,float-cast-overflow>)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES LABELS ${name} TIMEOUT 300)
endfunction()
