"""Running a detector over imagery: windows, blending, batches and runtimes."""
