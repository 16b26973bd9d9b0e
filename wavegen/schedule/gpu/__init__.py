"""The passes for GPUs: staging, roles, pipelining and staged writes."""
