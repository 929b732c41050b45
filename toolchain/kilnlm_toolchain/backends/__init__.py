"""The kernels for each kind of device, behind one interface."""
