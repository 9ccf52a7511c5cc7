"""The places from which engines are fetched: object stores and OCI registries."""
