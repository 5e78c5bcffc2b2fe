"""Stands in a rehearsal for a script that `server.py` runs: `client.py SOCKET SCRIPT ARGUMENT...`."""

import json
import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [b"."], [0, 1, 2])
    request = {"folder": os.getcwd(), "environment": dict(os.environ), "arguments": sys.argv[2:]}
    server.sendall(json.dumps(request).encode() + b"\n")
    status = int(server.makefile().readline())
if status < 0:
    os.kill(os.getpid(), -status)
sys.exit(status)
