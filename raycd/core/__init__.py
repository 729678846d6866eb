"""Value types, errors, threading and transfers to the device."""
