"""The INT8 attention kernels. Imports only torch and Triton; docs/int8.md explains the scheme."""
