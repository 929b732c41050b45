"""The devices that run a module, behind one interface."""
