"""Run a bundle on a phone, from a shell: the stock IREE runner, pushed and started with adb."""
