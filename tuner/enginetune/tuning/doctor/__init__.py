"""`enginetune doctor`: checks what this machine or pod can do."""
