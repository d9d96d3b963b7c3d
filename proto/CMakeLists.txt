# Generated code lands in the build tree and is included as "stepwell/v1/service.pb.h".
#
# protoc rewrites its output even when nothing in it changes, and most of the project includes that
# output. So it writes to one side, and only the files that differ are copied into place.
function(stepwell_generate target)
  cmake_parse_arguments(ARG "GRPC" "" "PROTOS" ${ARGN})
  list(TRANSFORM ARG_PROTOS APPEND .proto OUTPUT_VARIABLE all_protos)
  set(out ${CMAKE_CURRENT_BINARY_DIR})
  set(fresh ${out}/fresh)
  set(suffix pb)
  set(generator --cpp_out=${fresh})
  if(ARG_GRPC)
    set(suffix grpc.pb)
    set(generator --grpc_out=${fresh}
                  --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  add_library(${target} STATIC)
  foreach(proto ${ARG_PROTOS})
    set(stem ${proto}.${suffix})
    set(generated ${out}/${stem}.cc ${out}/${stem}.h)
    cmake_path(GET stem PARENT_PATH folder)
    add_custom_command(
      OUTPUT ${generated}
      COMMAND ${CMAKE_COMMAND} -E make_directory ${fresh} ${out}/${folder}
      COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} ${generator} ${proto}.proto
      COMMAND ${CMAKE_COMMAND} -E copy_if_different ${fresh}/${stem}.cc ${fresh}/${stem}.h
              ${out}/${folder}
      DEPENDS ${all_protos})
    target_sources(${target} PRIVATE ${generated})
  endforeach()
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
endfunction()

stepwell_generate(stepwell_messages PROTOS stepwell/v1/tensor stepwell/v1/optimizer
                                           stepwell/v1/service stepwell/stored/records
                                           stepwell/peer/peer stepwell/peer/standby)
target_link_libraries(stepwell_messages PUBLIC protobuf::libprotobuf)

stepwell_generate(stepwell_backup_messages PROTOS stepwell/stored/backup)
target_link_libraries(stepwell_backup_messages PUBLIC stepwell_messages)

stepwell_generate(stepwell_service GRPC PROTOS stepwell/v1/service)
target_link_libraries(stepwell_service PUBLIC stepwell_messages gRPC::grpc++)

stepwell_generate(stepwell_peer_services GRPC PROTOS stepwell/peer/peer stepwell/peer/standby)
target_link_libraries(stepwell_peer_services PUBLIC stepwell_messages gRPC::grpc++)

stepwell_generate(stepwell_etcd_messages PROTOS stepwell/etcd/v3/etcd)
target_link_libraries(stepwell_etcd_messages PUBLIC protobuf::libprotobuf)

find_package(OpenSSL REQUIRED)
# Apart from the rest, so that a program can link the client beside TensorFlow's own copies of these.
set(framework tensorflow/core/framework)
stepwell_generate(
  stepwell_memlog_messages
  PROTOS ${framework}/allocation_description ${framework}/log_memory
         ${framework}/tensor_description ${framework}/tensor_shape ${framework}/types
         stepwell/memlog/v1/event stepwell/memlog/v1/service)
target_link_libraries(stepwell_memlog_messages PUBLIC protobuf::libprotobuf)

find_package(zstd CONFIG REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
stepwell_library(proto PUBLIC stepwell_tensor stepwell_messages
                 PRIVATE gRPC::grpc++ OpenSSL::SSL zstd::libzstd_shared)
target_include_directories(stepwell_proto SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# At -Og, GCC cannot do the inlining that XXH3 would otherwise force.
target_compile_definitions(stepwell_proto PRIVATE XXH_INLINE_ALL
                           $<$<NOT:$<CONFIG:Release>>:XXH_NO_INLINE_HINTS>)
