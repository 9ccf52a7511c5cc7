"""The ways in which a stored object goes bad. Each takes a store and a key."""


def _flip(store, key):
    content = bytearray(store.get(key))
    content[len(content) // 2] ^= 1
    store.put(key, bytes(content))


DAMAGES = {
    "emptied": lambda store, key: store.put(key, b""),
    "cut": lambda store, key: store.put(key, store.get(key)[:-1]),
    "flipped": _flip,
    "missing": lambda store, key: store.delete(key),
}
