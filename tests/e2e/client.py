"""client.py URL BODY: sends a body to URL again and again, on one connection where it can, until /tmp/body is empty.

It prints each answer that differs from the one before, and each failure. It runs in a pod of the tuner's image.
"""

import sys
import time
from pathlib import Path

import httpx


def main():
    (file := Path("/tmp/body")).write_text(sys.argv[2])
    last = None
    with httpx.Client(timeout=60) as client:
        while body := file.read_text():
            try:
                answer = client.post(sys.argv[1], content=body).raise_for_status().text
            except httpx.HTTPError as error:
                answer = f"failed: {error!r}"
            if answer != last:
                print(last := answer, flush=True)
            time.sleep(0.04)


if __name__ == "__main__":
    main()
