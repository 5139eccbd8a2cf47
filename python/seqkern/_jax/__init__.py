"""The operators under JAX's transformations. The native module comes here when it meets a tracer."""
