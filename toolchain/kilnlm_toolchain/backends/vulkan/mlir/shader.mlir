hal.executable private @shader${number} {
  hal.executable.variant public @spirv target(<"vulkan-spirv", "vulkan-spirv-bda-v1">)
      objects([#hal.executable.object<{path = "${name}.spv", data = ${code}}>]) {
    hal.executable.export public @main ordinal(0) layout(#hal.pipeline.layout<${layout}>)
  }
}
