"""All state lives in one object store: a folder, S3, GCS or Azure."""
