"""The execution environment: devices, processes, threads, memory, files and logging."""
