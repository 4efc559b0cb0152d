# Compiles our GPU kernels into ggml's back ends. vendor/patches/*-variants.patch call them.

foreach(backend ggml-cuda ggml-hip)
  if(TARGET ${backend})
    set(hook "${CMAKE_CURRENT_SOURCE_DIR}/cuda_hook.cu")
    target_sources(${backend} PRIVATE "${hook}")
    target_include_directories(${backend} PRIVATE .)
    compile_as_ggml_cuda("${hook}" ${backend})
  endif()
endforeach()

function(add_attention_shader name)  # followed by glslc's flags
  set(header "${CMAKE_CURRENT_BINARY_DIR}/attention_${name}.spv.h")
  add_custom_command(
    OUTPUT "${header}"
    COMMAND "${Vulkan_GLSLC_EXECUTABLE}" -fshader-stage=compute --target-env=vulkan1.2 -mfmt=c
            ${ARGN} "${CMAKE_CURRENT_SOURCE_DIR}/attention.comp" -o "${header}"
    DEPENDS attention.comp attention_strip.glsl)
  add_custom_target(attention_${name} DEPENDS "${header}")
  add_dependencies(ggml-vulkan attention_${name})
endfunction()

if(TARGET ggml-vulkan)
  add_attention_shader(scalar)
  get_directory_property(glslc_has_matrices DIRECTORY "${LLAMA_DIR}/ggml/src/ggml-vulkan"
    DEFINITION GGML_VULKAN_COOPMAT_GLSLC_SUPPORT)
  if(glslc_has_matrices)
    add_attention_shader(matrices -DMATRICES)
  endif()
  set_source_files_properties("${PROJECT_BINARY_DIR}/ggml-vulkan.cpp" TARGET_DIRECTORY ggml-vulkan
    PROPERTIES INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR};${CMAKE_CURRENT_BINARY_DIR}")
endif()
