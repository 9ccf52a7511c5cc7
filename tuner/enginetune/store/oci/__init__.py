"""Engines as images in OCI registries."""

OCI_SCHEME = "oci://"
