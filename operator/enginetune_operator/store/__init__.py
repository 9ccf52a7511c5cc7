"""The gateway that keeps tenants apart in the default store, and their keys."""
