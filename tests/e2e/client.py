"""client.py URL: sends the last line of its input to URL again and again, on one connection where it can.

It prints each answer that differs from the one before, and each failure. It runs in a pod of the tuner's image.
"""

import sys
import threading
import time

import httpx


def main():
    bodies = [sys.stdin.readline()]
    reader = threading.Thread(target=lambda: [bodies.append(line) for line in sys.stdin])
    reader.start()
    last = None
    with httpx.Client(timeout=60) as client:
        while reader.is_alive():
            try:
                answer = client.post(sys.argv[1], content=bodies[-1]).raise_for_status().text
            except httpx.HTTPError as error:
                answer = f"failed: {error!r}"
            if answer != last:
                print(last := answer, flush=True)
            time.sleep(0.04)


if __name__ == "__main__":
    main()
