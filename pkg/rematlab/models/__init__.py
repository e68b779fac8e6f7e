"""Built-in workloads and their kernels. They name tensors, and know no policy."""
