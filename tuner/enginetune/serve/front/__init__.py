"""A front: the part of a server that talks to clients. It loads no runtime."""
