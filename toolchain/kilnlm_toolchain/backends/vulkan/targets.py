"""One target serves every vendor's GPU."""

from kilnlm_toolchain.backends.target import Target


class VulkanTarget(Target):
    @property
    def flags(self) -> tuple[str, ...]:
        # When IREE replays a command buffer of its own making, a copy in it gives wrong results.
        return (
            "--iree-hal-target-device=vulkan",
            "--iree-vulkan-dispatch-abi=bda",
            "--iree-hal-memoization=false",
        )


TARGETS = (VulkanTarget("vulkan", "vulkan", ()),)


def this_machine() -> Target:
    return TARGETS[0]
