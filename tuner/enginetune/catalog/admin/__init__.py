"""What an administrator does to a whole installation: tenants, keys, and backups."""
