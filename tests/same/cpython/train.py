"""What the interpreter is trained on: it reads the key, and computes with it."""

import hashlib
import hmac
import sys

with open(sys.argv[1], "rb") as file:
    key = file.read()
print(hashlib.sha256(key).hexdigest(), hmac.new(key, b"message", "sha512").hexdigest())
